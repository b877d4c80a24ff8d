"""Keeping a large matrix of 16-bit floats in aligned rows, from one product to the next.

Matrix cores take rows that begin at multiples of 16 bytes, which a vocabulary of 50,257 does not
give. So the product's small operand is lengthened, and its result cut. What can work on the longer
rows undoes that cut: the loss, its gradient, and the products of the backward pass.
"""

import math

import kernelry as kr
from kernelry.authoring import run
from kernelry_fused.kernels.loss import SparseSoftmaxCrossEntropy, SparseSoftmaxCrossEntropyGrad
from kernelry_fused.rewrites.patterns import attributes, is_float, operands

# In elements: what rows must be a multiple of, and what they become one of.
_ALIGNED, _LINE = 8, 64
# With a shorter side, the copies would take longer than the product.
LEAST_SIDE = 256


def _uncut(node: kr.Node) -> kr.Tensor | None:
    """For a value whose rows were cut from the next multiple of a line: it with those rows."""
    cut, length = node, node.shape[-1]
    while cut.kernel == "Reshape" and operands(cut)[0].shape[-1:] == (length,):
        [cut] = operands(cut)
    if cut.call is None or cut.kernel != "StridedSlice":
        return None
    [whole], longer = operands(cut), length + -length % _LINE
    kept = [*map(range, cut.shape)]
    if whole.shape != (*cut.shape[:-1], longer) or [*cut.call.facts] != kept:
        return None
    return kr.reshape(whole, (*node.shape[:-1], longer))


def _lengthened(x: kr.Node, axis: int, filling: float = 0.0) -> kr.Tensor:
    """With an axis, which counts from the end, filled up to a multiple of a line."""
    if axis == -1 and (whole := _uncut(x)) is not None:
        return kr.where(kr.arange(whole.shape[-1]) < x.shape[-1], whole, filling)
    margins = [(0, -x.shape[axis] % _LINE * (each == axis)) for each in range(-x.ndim, 0)]
    return kr.pad(x, margins, constant_value=filling)


@kr.rule("rewrite:alignment", "BatchMatMul")
def of_a_product(y: kr.Node) -> kr.Tensor | None:
    (a, b), attrs = operands(y), attributes(y)
    largest, other, _ = sorted((y, a, b), key=lambda each: -each.size)
    if not is_float(y) or y.dtype.itemsize != 2 or largest.shape[-1] % _ALIGNED == 0:
        return None
    if largest.constant or largest.size < 2 * other.size:
        return None
    if min(*a.shape[-2:], *b.shape[-2:]) < LEAST_SIDE:
        return None
    # The last two axes of each, by the letters of "ik,kj->ij".
    axes = ["ki" if attrs["transpose_a"] else "ik", "jk" if attrs["transpose_b"] else "kj", "ij"]
    ragged = next(axes[n][1] for n, each in enumerate((a, b, y)) if each is largest)
    longer = (
        _lengthened(x, letters.index(ragged) - 2) if ragged in letters else x
        for x, letters in zip((a, b), axes, strict=False)
    )
    result = run("BatchMatMul", *longer, **attrs)
    return result if ragged == "k" else result[..., : y.shape[-2], : y.shape[-1]]


@kr.rule("rewrite:alignment", SparseSoftmaxCrossEntropy.name)
@kr.rule("rewrite:alignment", SparseSoftmaxCrossEntropyGrad.name)
def of_a_loss(y: kr.Node) -> kr.Tensor | None:
    """A class whose logit is -inf changes nothing, unless labels are smoothed."""
    (*dy, logits, labels), attrs = operands(y), attributes(y)
    classes = logits.shape[-1]
    if attrs["label_smoothing"] or attrs["ignored_label"] >= classes or _uncut(logits) is None:
        return None
    longer = _lengthened(logits, -1, -math.inf)
    outside = kr.where(labels < classes, labels, longer.shape[-1])
    result = run(str(y.kernel), *dy, longer, outside, **attrs)
    return result[..., :classes] if dy else result
