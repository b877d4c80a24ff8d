"""Reaches the instructions that only the target sm_90a has, which the driver's compiler refuses.

A source has them as PTX comments that begin with HOPPER. It is built once for its PTX, which is
then retargeted, uncommented and built again.
"""

import re

import kernelry as kr

#: The PTX that such a kernel begins with. It leaves the first build's assembler nothing to do.
FIRST_BUILD = "exit; //FIRST BUILD"

# Earlier assemblers take the strides of a tensor map in other units.
_FIRST_PTX_WITH_BYTE_STRIDES = (8, 5)


def retargeted(ptx: bytes) -> bytes:
    """Return the PTX for the second build, given that of the first."""
    ptx = ptx.replace(b".target sm_90", b".target sm_90a").replace(b"//HOPPER ", b"")
    if b"tensormap" in ptx:
        version = re.search(rb"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
        if not version or tuple(map(int, version.groups())) < _FIRST_PTX_WITH_BYTE_STRIDES:
            raise kr.BackendError("tensor maps need a driver for CUDA 12.5 or later")
    if b"setmaxnreg" in ptx:
        # Warps can trade registers only where the assembler knows how many they start with.
        ptx = ptx.replace(b".reqntid", b".minnctapersm 1\n.reqntid")
    return ptx.replace(FIRST_BUILD.encode(), b"")
