"""Products of matrices."""

import functools
from typing import Any

import kernelry as kr
from kernelry.authoring import run
from kernelry_torch.aten.operands import as_dtype, decline_unless, kind, widen
from kernelry_torch.aten.replaying import replayed
from kernelry_torch.aten.table import aten, mapping

Transposed = tuple[bool, bool]

# Fusing a bias triples the time that a new shape takes, and batches of text keep bringing those.
_MOST_FUSED_SHAPES = 2


@mapping(aten.mm.default, aten.bmm.default, transposable=("self", "mat2"))
def mm(a: kr.Tensor, b: kr.Tensor, *, transposed: Transposed = (False, False)) -> kr.Tensor:
    decline_unless(a.dtype == b.dtype, "the factors have different dtypes")
    return run("BatchMatMul", a, b, transpose_a=transposed[0], transpose_b=transposed[1])


def _then_added(a: kr.Tensor, b: kr.Tensor, bias: kr.Tensor, transposed: Transposed) -> kr.Tensor:
    return mm(a, b, transposed=transposed) + bias


_added_as_stored = replayed(_then_added)


@functools.lru_cache(1024)
def _fused_shapes(weight: kr.Meta) -> set[tuple[int, ...]]:
    return set()


def _biased(a: kr.Tensor, b: kr.Tensor, bias: kr.Tensor, transposed: Transposed) -> kr.Tensor:
    shapes = _fused_shapes(b.meta)
    if len(shapes) < _MOST_FUSED_SHAPES:
        shapes.add(a.shape)
    return (_added_as_stored if a.shape in shapes else _then_added)(a, b, bias, transposed)


def _added(x: kr.Tensor, product: kr.Tensor, beta: Any, alpha: Any) -> kr.Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    if kind(product) in "iu":
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else widen(product) * alpha
    return product if beta == 0 else product + (x if beta == 1 else widen(x) * beta)


@mapping(aten.addmm.default, transposable=("mat1", "mat2"))
@mapping(aten.baddbmm.default, transposable=("batch1", "batch2"))
def addmm(
    x: kr.Tensor, a: kr.Tensor, b: kr.Tensor, *, beta: Any, alpha: Any, transposed: Transposed
) -> kr.Tensor:
    is_bias = x.shape == (b.shape[-2 if transposed[1] else -1],)
    if is_bias and beta == alpha == 1 and kind(a) == "f" and x.dtype == a.dtype == b.dtype:
        return _biased(a, b, x, transposed)
    return _added(x, mm(a, b, transposed=transposed), beta, alpha)


@mapping(aten.linear.default, transposable=("weight",))
def linear(
    x: kr.Tensor, weight: kr.Tensor, bias: kr.Tensor | None, *, transposed: tuple[bool]
) -> kr.Tensor:
    flags = False, not transposed[0]
    return mm(x, weight, transposed=flags) if bias is None else _biased(x, weight, bias, flags)


@mapping(aten.addbmm.default)
def addbmm(x: kr.Tensor, a: kr.Tensor, b: kr.Tensor, *, beta: Any, alpha: Any) -> kr.Tensor:
    return _added(x, kr.tensordot(a, b, axes=((0, 2), (0, 1))), beta, alpha)


@mapping(aten.addmv.default)
def addmv(x: kr.Tensor, a: kr.Tensor, b: kr.Tensor, *, beta: Any, alpha: Any) -> kr.Tensor:
    return _added(x, a @ b, beta, alpha)


mapping(aten.mv.default, aten.dot.default)(kr.matmul)
mapping(aten.vdot.default)(kr.vecdot)


@mapping(aten._int_mm.default)
def integer_mm(a: kr.Tensor, b: kr.Tensor) -> kr.Tensor:
    return as_dtype(a, kr.int32) @ as_dtype(b, kr.int32)
