"""Which dtypes a kernel computes in, and how its inputs are brought to one."""

from typing import NamedTuple

from kernelry.dtypes import DType, as_dtype, kind_of, promote
from kernelry.errors import DTypeError
from kernelry.specification import Meta

_KIND_NAMES = {"b": "bool", "i": "integer", "u": "integer", "f": "floating-point", "c": "complex"}


class Domain(NamedTuple):
    """The dtype kinds that a kernel computes in, and what becomes of the other inputs."""

    kinds: str
    converted: str = ""
    """Kinds that are accepted by converting them to `target`."""
    target: str = "float32"

    def dtype_for(self, *inputs: Meta) -> DType:
        """Return the dtype in which these inputs are computed, or refuse them."""
        dtype = promote(*(x.dtype for x in inputs))
        kind = kind_of(dtype)
        if kind in self.converted:
            return as_dtype(self.target)
        if kind not in self.kinds:
            names = dict.fromkeys(_KIND_NAMES[kind] for kind in self.converted + self.kinds)
            raise DTypeError(
                f"expected {' or '.join(names)} input, got {dtype}; convert it with kr.astype"
            )
        return dtype


ANY = Domain("biufc")
ORDERED = Domain("biuf")
NUMBER = Domain("iufc", converted="b", target="int32")
REAL = Domain("iuf", converted="b", target="int32")
INEXACT = Domain("fc", converted="biu")
FLOAT = Domain("f", converted="biu")
BITS = Domain("biu")
INTEGER = Domain("iu")
BOOL = Domain("b")


def common_float(**inputs: Meta | None) -> tuple[DType, dict[str, DType]]:
    """Return the real float dtype of the inputs that are present, and the casts that lead to it."""
    present = {name: meta for name, meta in inputs.items() if meta is not None}
    dtype = FLOAT.dtype_for(*present.values())
    return dtype, {name: dtype for name, meta in present.items() if meta.dtype != dtype}
