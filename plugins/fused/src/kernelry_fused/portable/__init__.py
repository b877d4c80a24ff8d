"""Kernels in the kernel language. A backend without workgroups runs the composites instead.

None uses atomics, so a run repeats bit for bit on one device.

A file that has a namesake in `kernels` declares kernels, and every program loads it. So it imports
the long ways to compute them, which are the other files, only as it plans a call.
"""
