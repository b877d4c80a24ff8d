"""Reaches the instructions that only the target sm_90a has, which the driver's compiler refuses.

A source has them as PTX comments that begin with HOPPER. It is built once for its PTX, which is
then retargeted, uncommented and built again. A comment RESIDENTS says for how many groups on a
multiprocessor the assembler is to leave registers.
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
    # Warps can trade registers only where the assembler knows how many they start with.
    wanted = re.findall(rb"//RESIDENTS ([2-9])", ptx) or [b"1"] * (b"setmaxnreg" in ptx)
    if wanted:
        ptx = ptx.replace(b".reqntid", b".minnctapersm %b\n.reqntid" % wanted[0])
    return ptx.replace(FIRST_BUILD.encode(), b"")
