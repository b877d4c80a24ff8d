"""Gradients and composites: the detection family.

There are none: non-maximum suppression chooses indices, and gradients flow through the gather that
uses them.
"""
