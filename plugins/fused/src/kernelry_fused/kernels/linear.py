"""Products with weights that stay as they are stored: in one of GGUF's formats, or short floats."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import kernelry as kr
from kernelry.authoring import require, run
from kernelry_fused.kernels.checks import (
    cast,
    product,
    require_floats,
    require_last_axis,
    require_shape,
    widen,
)
from kernelry_fused.kernels.decoding import decoded
from kernelry_fused.kernels.formats import format_named
from kernelry_fused.kernels.gating import CURVES, GatedActivation
from kernelry_fused.kernels.normalization import RMSNorm

#: A product of so many rows takes as long as reading its weights does.
FEW_ROWS = 4
_ROUNDINGS = ("float32", "float16", "bfloat16")


class Sizes(NamedTuple):
    """The facts of a call: [rows, inner] by [inner, columns]."""

    rows: int
    inner: int
    columns: int


def _require_words(words: kr.Meta, format: str, width: int) -> None:
    length = format_named(format, width).plane_starts(width)[-1]
    fits = words.dtype == kr.int32 and words.shape[1:] == (length,)
    require(fits, f"rows of {width} weights in {format} must be int32 of shape [rows, {length}]")


def _sizes(
    x: kr.Meta, weights: kr.Meta, format: str, width: int, rounding: str, *, transpose: bool
) -> Sizes:
    require_floats(x=x)
    require_last_axis("x", x)
    require(weights.ndim == 2, "weights must be a matrix")
    require(rounding in _ROUNDINGS, f"rounding must be one of {_ROUNDINGS}, not {rounding!r}")
    if format:
        _require_words(weights, format, width)
    else:
        require_floats(weights=weights)
    sides = weights.shape[0], width if format else weights.shape[1]
    inner, columns = sides[::-1] if transpose else sides
    require(x.shape[-1] == inner, f"x must have rows of {inner} elements, not {x.shape[-1]}")
    return Sizes(x.size // inner, inner, columns)


@kr.spec
def Linear(
    x: kr.Meta,
    weights: kr.Meta,
    *,
    format: str = "",
    width: int = 0,
    transpose: bool = True,
    rounding: str = "float32",
) -> kr.Inferred:
    """`x @ weights.T`, or `x @ weights` without `transpose`, in the dtype of `x`.

    The weights are floats of any dtype, or with a `format` the words of a QuantizedMatrix of that
    `width`. A device may first round both operands to the dtype of `x`, or, if that is float32, to
    the one that `rounding` names. Sums are in float32 at least.
    """
    facts = _sizes(x, weights, format, width, rounding, transpose=transpose)
    return kr.Inferred(kr.Meta((*x.shape[:-1], facts.columns), x.dtype), facts=facts)


@kr.spec
def FusedLinear(
    x: kr.Meta,
    weights: kr.Meta,
    norm: kr.Meta | None = None,
    *,
    format: str = "",
    width: int = 0,
    rounding: str = "float32",
    epsilon: float = 1e-5,
    activation: str = "",
) -> kr.Inferred:
    """Linear, after RMSNorm with the weight `norm` if there is one.

    With an `activation`, the first half of each row of the result gates the second, as in
    GatedActivation.
    """
    facts = _sizes(x, weights, format, width, rounding, transpose=True)
    require_floats(norm=norm)
    require_shape(x.shape[-1:], norm=norm)
    require(epsilon >= 0, f"epsilon must be at least 0, not {epsilon}")
    require(activation in ("", *CURVES), f"activation must be one of {list(CURVES)}, if any")
    columns, odd = divmod(facts.columns, 2 if activation else 1)
    require(not odd, "gated weights must have an even number of rows")
    return kr.Inferred(kr.Meta((*x.shape[:-1], columns), x.dtype), facts=facts)


@kr.spec
def QuantizedRows(words: kr.Meta, ids: kr.Index, *, format: str, width: int) -> kr.Inferred:
    """The float32 row of a QuantizedMatrix for each id; zeros for an id that is out of range."""
    _require_words(words, format, width)
    output = kr.Meta((*ids.shape, width), kr.float32)
    return kr.Inferred(output, index_limits={"ids": words.shape[0]})


@kr.composite(Linear)
def _linear(call: kr.KernelCall, x: kr.Tensor, weights: kr.Tensor) -> kr.Tensor:
    attrs = call.attrs
    matrix = decoded(weights, attrs["format"], attrs["width"]) if attrs["format"] else weights
    rows = widen(kr.reshape(x, (call.facts.rows, call.facts.inner)))
    y = product(rows, cast(matrix, rows.dtype), transpose_b=attrs["transpose"])
    return kr.reshape(cast(y, x.dtype), call.output.shape)


@kr.composite(QuantizedRows)
def _quantized_rows(call: kr.KernelCall, words: kr.Tensor, ids: kr.Tensor) -> kr.Tensor:
    chosen = kr.gather(words, kr.reshape(ids, (ids.size,)))
    return kr.reshape(decoded(chosen, call.attrs["format"], call.attrs["width"]), call.output.shape)


@kr.composite(FusedLinear)
def _fused_linear(
    call: kr.KernelCall, x: kr.Tensor, weights: kr.Tensor, norm: kr.Tensor | None
) -> kr.Tensor:
    attrs = dict(call.attrs)
    epsilon, activation = attrs.pop("epsilon"), attrs.pop("activation")
    y = run(Linear, x if norm is None else run(RMSNorm, x, norm, epsilon=epsilon), weights, **attrs)
    if not activation:
        return y
    half = call.output.shape[-1]
    return run(GatedActivation, y[..., :half], y[..., half:], activation=activation)


@kr.gradient(Linear)
def _gradient(
    call: kr.KernelCall, x: kr.Tensor, weights: kr.Tensor, output: kr.Tensor
) -> Mapping[Any, Any]:
    attrs = {**call.attrs, "transpose": not call.attrs["transpose"]}
    if attrs["rounding"] == "float16":
        attrs["rounding"] = "bfloat16"  # Gradients are often too small for float16.

    def of_weights(dy: kr.Tensor) -> kr.Tensor:
        pair = [kr.reshape(each, (call.facts.rows, each.shape[-1])) for each in (x, dy)]
        left, right = pair if attrs["transpose"] else pair[::-1]
        return cast(product(left, right, transpose_a=True), call.inputs["weights"].dtype)

    return {"x": lambda dy: run(Linear, dy, weights, **attrs), "weights": of_weights}
