"""The elementwise work that `kr.jit` hands to a product, as text for its programs."""

from typing import NamedTuple

import numpy as np

import kernelry_portable as kp
from kernelry_opencl.dialect import pointer_type


class Tail(NamedTuple):
    """What `tiles.cl` needs before it to call a tail, and the buffers in place of the result."""

    name: str
    source: str
    bindings: tuple[kp.Binding, ...]


def print_tail(name: str, listing: kp.Listing, *, whole_tiles: bool) -> Tail:
    """Wrap the listing that `Launches.with_tail` is given in a function."""
    arrays = listing.buffers
    parameters = ", ".join(pointer_type(array) + array.name for array in arrays)
    elements = ", ".join(f"const float element{lane}" for lane in range(4))
    lines = [
        listing.helpers,
        "#define WHOLE_TILES" * whole_tiles,
        f"#define TAIL_PARAMETERS {parameters}",
        f"#define TAIL_ARGUMENTS {', '.join(array.name for array in arrays)}",
        "inline __attribute__((always_inline))",
        f"void tail(TAIL_PARAMETERS, const int index, {elements}) {{",
        listing.body,
        "}\n",
    ]
    bindings = (kp.Binding(each.name, np.dtype(each.element), each.is_written) for each in arrays)
    return Tail(name, "\n".join(lines), tuple(bindings))
