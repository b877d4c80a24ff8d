"""What the mappings share: PyTorch's ways with numbers, dtypes and axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch

import kernelry as kr
from kernelry_torch.aten.table import Operator

Operand: TypeAlias = Any
"""A tensor, or a Python number in its place."""
Dims: TypeAlias = int | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])


def overloads(*packets: Any) -> list[Operator]:
    """The overloads of some operators that change no argument and name their axes by number."""
    found = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return [
        each
        for each in found
        if torch._C._dispatch_has_kernel(each.name())
        and not each._schema.is_mutable
        and not any(x.name == "names" or _is_named_axis(x) for x in each._schema.arguments)
    ]


def _is_named_axis(argument: torch.Argument) -> bool:
    return argument.name.startswith("dim") and "str" in str(argument.type)


def decline_unless(holds: object, reason: str) -> None:
    """Leave a call to a decomposition or to the host."""
    if not holds:
        raise kr.Declined(reason)


def kind(x: kr.Tensor) -> str:
    """NumPy's letter for the kind of a tensor's dtype."""
    return kr.dtypes.kind_of(x.dtype)


def as_dtype(x: kr.Tensor, dtype: kr.DTypeLike) -> kr.Tensor:
    """`x` in a dtype, which is `x` itself if it has that."""
    return kr.astype(x, dtype, copy=False)


def is_short(x: Operand) -> bool:
    """Whether it is a tensor of 16-bit floats."""
    return isinstance(x, kr.Tensor) and x.dtype.itemsize == 2 and kind(x) == "f"


def widen(x: Operand) -> Any:
    """A tensor of 16-bit floats as float32, and anything else as it is."""
    return kr.astype(x, kr.float32) if is_short(x) else x


def rounding_once(function: Function) -> Function:
    """Make a formula compute in float32 at least. The table rounds what it returns."""

    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Any:
        return function(*map(widen, args), **kwargs)

    return cast(Function, widened)


def element(number: Any, dtype: kr.DType) -> Any:
    """A number that is stored or is a bound. PyTorch refuses one that an integer cannot hold."""
    if kr.dtypes.kind_of(dtype) in "iu":
        limits = kr.iinfo(dtype)
        least = -limits.max if isinstance(number, int) and not limits.min else limits.min
        if not least <= number.real <= limits.max:
            raise RuntimeError(f"{number} cannot be converted to type {dtype} without overflow")
    return wrapped(number, dtype)


def wrapped(number: Any, dtype: kr.DType) -> Any:
    """A Python number as PyTorch converts an operand to a dtype: an integer wraps around."""
    match kr.dtypes.kind_of(dtype):
        case "b":
            return bool(number)
        case "i" | "u":
            limits = kr.iinfo(dtype)
            return (int(number.real) - limits.min) % 2**limits.bits + limits.min
        case "f":
            return float(number.real)
    return number


def as_tensor(x: Operand, dtype: kr.DType) -> kr.Tensor:
    """A tensor or a Python number as a tensor of a dtype."""
    if isinstance(x, kr.Tensor):
        return as_dtype(x, dtype)
    return kr.full((), element(x, dtype), dtype=dtype)


def with_axis(x: kr.Tensor) -> kr.Tensor:
    """PyTorch lets a 0-d tensor have the axis 0."""
    return x if x.ndim else kr.reshape(x, (1,))


def flat(x: kr.Tensor) -> kr.Tensor:
    """The elements as a vector."""
    return x if x.ndim == 1 else kr.reshape(x, (x.size,))


def axes_of(x: kr.Tensor, dims: Dims) -> tuple[int, ...]:
    """The axes of a reduction, counted from the first. Naming none means all."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(dim % x.ndim for dim in listed) if listed and x.ndim else tuple(range(x.ndim))


def along(vector: kr.Tensor, axis: int, ndim: int) -> kr.Tensor:
    """A vector in the shape in which it broadcasts along one of `ndim` axes."""
    return kr.reshape(vector, (vector.size, *(1,) * (ndim - 1 - axis % ndim)))


def positions(shape: Sequence[int], axis: int) -> kr.Tensor:
    """Each element's position along an axis, in a shape that broadcasts."""
    return along(kr.arange(shape[axis]), axis, len(shape))


def at(axis: int, ndim: int, key: Any) -> tuple[Any, ...]:
    """The subscript that applies `key` to one axis."""
    return (*(slice(None),) * (axis % ndim), key)


def per_axis(sizes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Sizes for each spatial axis, where one may stand for all."""
    listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return listed * rank if len(listed) == 1 else listed


def masked(wanted: Sequence[bool], *gradients: Callable[[], Any]) -> tuple[Any, ...]:
    """The gradients that an `output_mask` asks for, and None for the others."""
    return tuple(make() if asked else None for asked, make in zip(wanted, gradients, strict=True))
