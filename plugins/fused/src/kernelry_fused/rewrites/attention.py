"""Attention: a product, a scale, perhaps a mask, a softmax and another product."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.rewrites.heads import attend
from kernelry_fused.rewrites.patterns import attributes, is_float, number, operands

# A score that is set to this or less weighs nothing beside any that is not.
_HIDING = {2: -1e4, 4: -1e9, 8: -1e9}
_MOST_INSPECTED = 2**22
_ORDERS = (slice(None), slice(None, None, -1))


class _Scores(NamedTuple):
    """`scale * q @ k.mT`, with `mask` added or, if it is of bools, `hidden` where it is false."""

    product: kr.Node
    q: kr.Tensor
    k: kr.Tensor
    scale: float
    mask: kr.Tensor | None = None
    hidden: float = -math.inf


@kr.rule("rewrite:attention", "BatchMatMul")
def after_a_product(y: kr.Node) -> kr.Tensor | None:
    weights, v = operands(y)
    if attributes(y)["transpose_a"]:
        return None
    return _attention(y, weights, v.mT if attributes(y)["transpose_b"] else v, y.shape)


@kr.rule("rewrite:attention", "Einsum")
def after_an_einsum(y: kr.Node) -> kr.Tensor | None:
    terms, result = _terms(y)
    for order in _ORDERS if len(terms) == 2 else ():
        (weights, labels), (v, others) = terms[order]
        size = "".join(set(others) - set(labels))
        wanted, made = labels[:-2] + labels[-1] + size, labels[:-1] + size
        if len(size) == 1 and _permutes(others, wanted) and _permutes(made, result):
            shape = tuple(y.shape[result.index(label)] for label in made)
            values = _arranged(v, others, wanted)
            if (found := _attention(y, weights, values, shape)) is not None:
                return _arranged(found, made, result)
    return None


def _attention(
    y: kr.Node, weights: kr.Node, v: kr.Tensor, shape: tuple[int, ...]
) -> kr.Tensor | None:
    alone = _alone(weights) if is_float(y) else None
    alone, is_blind = _before_blinding(alone)
    cleared = None if alone is None else _before_clearing(alone)
    logits = _softmax_input(alone if cleared is None else cleared)
    scores = None if logits is None else _scores(logits)
    if logits is None or scores is None or scores.product.dtype != y.dtype:
        return None
    if weights.shape[:-1] != shape[:-1]:
        return None
    batch = logits.shape[:-2]
    q = _batched(scores.q, scores.product, batch, shared=False)
    shared = scores.k.shape[:-2] == v.shape[:-2]
    k, v = _batched(scores.k, scores.product, batch, shared), _batched(v, weights, batch, shared)
    mask, attrs = _simplified(scores.mask, *logits.shape[-2:])
    inputs = [q, k, v, mask]
    attrs |= {"scale": scores.scale, "empty_rows": math.nan}
    if not _is_faster(inputs, attrs):
        return None
    result = attend(inputs, attrs, clears_nan=cleared is not None)
    if mask is not None and math.isfinite(scores.hidden):
        evenly = kr.mean(v, axis=-2, keepdims=True)
        result = kr.where(kr.any(mask, axis=-1, keepdims=True), result, evenly)
    if alone is not None and is_blind is not None:
        result = kr.where(is_blind, 0, _shaped(result, (*alone.shape[:-1], shape[-1])))
    return _shaped(result, shape)


def _before_blinding(node: kr.Node | None) -> tuple[kr.Node | None, kr.Node | None]:
    """For weights of which whole rows are set to 0, as ONNX defines attention: those, and which."""
    if node is not None and node.kernel == "Select":
        rows, zero, weights = operands(node)
        if rows.shape[-1:] == (1,) and number(zero) == 0 and weights.uses == 1:
            return (weights, rows) if weights.meta == node.meta else (node, None)
    return node, None


def _before_clearing(node: kr.Node) -> kr.Node | None:
    """For `where(isnan(weights), 0, weights)`, as PyTorch exports attention: the weights."""
    if node.kernel != "Select":
        return None
    test, zero, weights = operands(node)
    is_it = test.kernel == "IsNan" and operands(test)[0] is weights and number(zero) == 0
    return weights if is_it and (test.uses, weights.uses) == (1, 2) else None


def _simplified(mask: Any, length: int, keys: int) -> tuple[kr.Tensor | None, dict[str, Any]]:
    """A mask and attributes. A constant that hides nothing, or only the future, needs no mask."""
    if not (isinstance(mask, kr.Node) and mask.constant and mask.size <= _MOST_INSPECTED):
        return mask, {}
    values = mask.numpy()
    seen = values if mask.dtype == kr.bool else values == 0
    if seen.all():
        return None, {}
    hides = (
        mask.dtype == kr.bool
        or (seen | (values <= _HIDING.get(mask.dtype.itemsize, -math.inf))).all()
    )
    if hides and keys >= length and (seen == np.tri(length, keys, keys - length, bool)).all():
        return None, {"causal": True, "offset": keys - length}
    return mask, {}


def _is_faster(inputs: list[Any], attrs: dict[str, Any]) -> bool:
    """Not where the backend has a product of its own, unless attention has its matrix cores too."""
    kind = kr.explain("kernelry.Attention", inputs, attrs).kind
    if kind != "portable":
        return kind == "native"
    backend, dtype = kr.find_backend(kr.get_backend()), inputs[0].dtype
    offered = backend.dialect.fragments if isinstance(backend, kp.ShaderBackend) else ()
    if dtype.itemsize == 2 and any(each.dtype == kr.dtypes.dtype_name(dtype) for each in offered):
        return True
    return kr.explain("BatchMatMul", inputs[:2], {"transpose_b": True}).kind != "native"


def _alone(node: kr.Node) -> kr.Node | None:
    """A value before conversions and changes of its batch axes, if nothing else uses it."""
    while node.uses == 1 and node.ndim >= 2:
        if node.kernel not in ("Cast", "Identity", "Reshape"):
            return node
        [source] = operands(node)
        if not is_float(source) or source.shape[-2:] != node.shape[-2:]:
            return None
        node = source
    return None


def _softmax_input(node: kr.Node | None) -> kr.Node | None:
    if node is None:
        return None
    if node.kernel == "Softmax":
        return _alone(operands(node)[0]) if attributes(node)["dim"] == node.ndim - 1 else None
    if node.kernel != "RealDiv":
        return None
    grown, total = operands(node)
    if grown.kernel != "Exp" or grown.uses != 2 or not _reduces(total, "Sum", grown):
        return None
    [shifted] = operands(grown)
    if shifted.kernel != "Sub" or shifted.uses != 1:
        return None
    logits, peak = operands(shifted)
    return logits if logits.uses == 2 and _reduces(peak, "Max", logits) else None


def _reduces(node: kr.Node, kernel: str, rows: kr.Node) -> bool:
    is_it = node.kernel == kernel and operands(node)[0] is rows
    return is_it and node.uses == 1 and node.shape == (*rows.shape[:-1], 1)


def _scores(node: kr.Node) -> _Scores | None:
    if node.kernel not in ("Add", "Sub", "Select"):
        return _scaled(node)
    *condition, first, second = operands(node)
    for inner, other in [(first, second), (second, first)][: 1 if node.kernel == "Sub" else 2]:
        scores = _scaled(_alone(inner)) if inner.shape == node.shape else None
        if scores is None:
            continue
        if not condition:
            return scores._replace(mask=other if node.kernel == "Add" else -other)
        hidden = number(other)
        if hidden is not None and hidden <= _HIDING.get(node.dtype.itemsize, -math.inf):
            seen = condition[0] if inner is first else kr.logical_not(condition[0])
            return scores._replace(mask=seen, hidden=hidden) if seen.ndim else None
    return None


def _scaled(node: kr.Node | None) -> _Scores | None:
    if node is None:
        return None
    node, scale = _without_factor(node, _alone)
    if node.kernel == "BatchMatMul":
        (a, left), (b, right) = (_without_factor(x, lambda x: x) for x in operands(node))
        q = _swapped(a) if attributes(node)["transpose_a"] else a
        k = b if attributes(node)["transpose_b"] else _swapped(b)
        return _Scores(node, q, k, scale * left * right)
    terms, result = _terms(node)
    for order in _ORDERS if len(terms) == 2 else ():
        (q, labels), (k, others) = terms[order]
        size = "".join(set(labels) - set(result))
        rows, columns = result[:-1] + size, result[:-2] + result[-1] + size
        if len(size) == 1 and _permutes(labels, rows) and _permutes(others, columns):
            return _Scores(node, _arranged(q, labels, rows), _arranged(k, others, columns), scale)
    return None


def _without_factor(
    node: kr.Node, through: Callable[[kr.Node], kr.Node | None]
) -> tuple[kr.Node, float]:
    """A value before a moderate positive number scaled it, and that number."""
    for order in {"Multiply": _ORDERS, "RealDiv": _ORDERS[:1]}.get(str(node.kernel), ()):
        inner, factor = operands(node)[order]
        by, source = number(factor) or 0.0, through(inner)
        if 2**-16 <= by <= 2**16 and source is not None and inner.meta == node.meta:
            return source, by if node.kernel == "Multiply" else 1 / by
    return node, 1.0


def _swapped(node: kr.Node) -> kr.Tensor:
    """A value with its last two axes swapped, by one transposition at most."""
    if node.kernel != "Transpose":
        return node.mT
    *batch, rows, columns = attributes(node)["perm"]
    return _permuted(operands(node)[0], (*batch, columns, rows))


def _batched(x: kr.Tensor, within: kr.Node, batch: tuple[int, ...], shared: bool) -> kr.Tensor:
    """An operand of a product, with the softmax's batch axes. One head may be `shared` by all."""
    if shared and batch and x.shape[:-2] == (*batch[:-1], 1):
        return x
    whole = (*within.shape[:-2], *x.shape[-2:])
    return _shaped(x if x.shape == whole else kr.broadcast_to(x, whole), (*batch, *x.shape[-2:]))


def _shaped(x: kr.Tensor, shape: tuple[int, ...]) -> kr.Tensor:
    return x if x.shape == shape else kr.reshape(x, shape)


def _permuted(x: kr.Tensor, order: tuple[int, ...]) -> kr.Tensor:
    return x if order == tuple(range(x.ndim)) else kr.permute_dims(x, order)


def _terms(node: kr.Node) -> tuple[list[tuple[kr.Node, str]], str]:
    """The operands of an Einsum with their labels, and those of its result."""
    if node.kernel != "Einsum":
        return [], ""
    given, result = attributes(node)["equation"].split("->")
    terms = list(zip(operands(node), given.split(","), strict=True))
    return terms if all(len(labels) >= 2 for _, labels in [*terms, (node, result)]) else [], result


def _permutes(labels: str, others: str) -> bool:
    return sorted(labels) == sorted(others) and len(set(labels)) == len(labels)


def _arranged(x: kr.Tensor, labels: str, wanted: str) -> kr.Tensor:
    return _permuted(x, tuple(map(labels.index, wanted)))
