"""Array functions that pad, and that slice at an offset held in a tensor."""

from collections.abc import Sequence

from kernelry.array.operands import Operand
from kernelry.engine.conversion import as_tensor
from kernelry.engine.dispatch import dispatch
from kernelry.engine.tensor import Tensor
from kernelry.specs.checks import one_of

__all__ = ["dynamic_slice", "dynamic_update_slice", "pad"]


def pad(
    x: Operand,
    paddings: int | Sequence[Sequence[int]],
    /,
    *,
    mode: str = "constant",
    constant_value: complex = 0,
) -> Tensor:
    """`x` with a margin: one width for all sides, or a (before, after) pair for each axis.

    `mode` is 'constant', 'reflect' or 'symmetric', as in NumPy.

    >>> pad([1, 2, 3], [(2, 0)], mode="reflect").numpy()
    array([3, 2, 1, 2, 3], dtype=int32)
    """
    x = as_tensor(x)
    if isinstance(paddings, int):
        paddings = ((paddings, paddings),) * x.ndim
    if one_of(mode, ("constant", "reflect", "symmetric"), "pad: mode") == "constant":
        return dispatch("PadV2", (x,), {"paddings": paddings, "constant_value": constant_value})
    return dispatch("MirrorPad", (x,), {"paddings": paddings, "mode": mode})


def dynamic_slice(x: Operand, start: Operand, size: int, /, *, axis: int = 0) -> Tensor:
    """`size` positions along `axis` from `start`, which can change without a new `kr.jit` record.

    >>> dynamic_slice([1, 2, 3, 4], 1, 2).numpy()
    array([2, 3], dtype=int32)
    """
    return dispatch("DynamicSlice", (as_tensor(x), as_tensor(start)), {"axis": axis, "size": size})


def dynamic_update_slice(
    x: Operand, update: Operand, start: Operand, /, *, axis: int = 0
) -> Tensor:
    """`x` with `update` along `axis` from `start`. What would fall outside `x` is dropped."""
    inputs = as_tensor(x), as_tensor(update), as_tensor(start)
    return dispatch("DynamicUpdateSlice", inputs, {"axis": axis})
