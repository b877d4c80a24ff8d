"""A group kernel, with the map twin that backends without workgroups run."""

from collections.abc import Callable

import kernelry as kr
import kernelry_portable as kp


@kr.spec
def RowNorm(x: kr.Meta) -> kr.Meta:
    """The Euclidean length of each row, which is the last axis."""
    if x.dtype.kind != "f":
        raise kr.DTypeError("x must be floating-point")
    if x.ndim == 0:
        raise kr.InvalidArgumentError("x must have at least one axis")
    return kr.Meta(x.shape[:-1], x.dtype)


def sum_of_squares(x: kp.Input, row: kp.Value, first: kp.Operand, step: int) -> kp.Value:
    """Add up the squares of every `step`-th element of a row."""
    length = x.shape[-1]
    total = kp.var(0.0)
    for column in kp.range(first, length, step):
        element = x[row * length + column]
        total += element * element
    return total


@kp.kernel(RowNorm)
def row_norm(i: kp.Value, x: kp.Input) -> kp.Value:
    return kp.sqrt(sum_of_squares(x, i, 0, 1))


@kp.group_kernel(RowNorm, threads=64, groups=lambda call: call.output.size, override=True)
def row_norm_by_group(group: kp.Group, x: kp.Input, result: kp.Output) -> None:
    # Neighbouring threads read neighbouring elements, which a GPU fetches together.
    share = sum_of_squares(x, group.id, group.thread, group.threads)
    total = kp.group_reduce(share, lambda a, b: a + b)
    with kp.when(group.thread == 0):
        result[group.id] = kp.sqrt(total)


@kr.gradient(RowNorm)
def row_norm_gradient(
    call: kr.KernelCall, x: kr.Tensor, norm: kr.Tensor
) -> dict[str, Callable[[kr.Tensor], kr.Tensor]]:
    # A row of zeros has no direction, and gets a gradient of zero.
    return {"x": lambda dy: x * (dy / kr.where(norm == 0, 1, norm))[..., None]}
