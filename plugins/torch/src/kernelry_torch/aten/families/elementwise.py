"""Operators that work on each element alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_standard import formulas
from kernelry_torch.aten.operands import (
    Operand,
    as_dtype,
    as_tensor,
    decline_unless,
    element,
    is_short,
    kind,
    overloads,
    rounding_once,
    widen,
    wrapped,
)
from kernelry_torch.aten.table import aten, mapping

Binary = Callable[[Any, Any], kr.Tensor]


def _pair(a: Operand, b: Operand) -> tuple[Any, Any]:
    """Two operands that kernelry's functions treat as PyTorch's do."""
    if isinstance(a, kr.Tensor):
        return a, b if type(b) is not int or kind(a) not in "iu" else wrapped(b, a.dtype)
    if isinstance(b, kr.Tensor):
        return _pair(b, a)[::-1]
    return kr.asarray(np.asarray(a)), b


def _checked(number: Operand, beside: Operand) -> Any:
    """A number that must fit the dtype of a tensor, and anything else as it is."""
    is_number = isinstance(number, int | float) and isinstance(beside, kr.Tensor)
    return element(number, beside.dtype) if is_number else number


def _unrounded(a: Operand, b: Operand) -> tuple[Any, Any]:
    """As `_pair`, but a number that a 16-bit float cannot hold is not rounded to one."""
    for tensor, number in ((a, b), (b, a)):
        if not isinstance(number, kr.Tensor) and is_short(tensor):
            with np.errstate(over="ignore"):
                if float(tensor.dtype.type(float(number))) != number:
                    return widen(a), widen(b)
    return _pair(a, b)


def _on(operands: Callable[[Any, Any], tuple[Any, Any]], function: Binary) -> Binary:
    return lambda a, b: function(*operands(a, b))


def _sign(x: kr.Tensor) -> kr.Tensor:
    return kr.where(kr.isnan(x), 0, kr.sign(x)) if kind(x) == "f" else kr.sign(x)


def _angle(x: kr.Tensor) -> kr.Tensor:
    if kind(x) == "c":
        return kr.atan2(kr.imag(x), kr.real(x))
    return kr.where(x < 0, math.pi, kr.where(kr.isnan(x), x, 0))


def _ignoring_nan(choose: Binary) -> Binary:
    return lambda a, b: kr.where(a != a, b, kr.where(b != b, a, choose(a, b)))


_SAME_NAME = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf"),
    *("exp", "expm1", "floor", "isinf", "isnan", "log", "log10", "log1p", "log2", "reciprocal"),
    *("rsqrt", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)
_UNARY: dict[str, Callable[..., kr.Tensor]] = {
    **{name: getattr(kr, name) for name in _SAME_NAME},
    "neg": kr.negative,
    "bitwise_not": kr.bitwise_invert,
    "sign": _sign,
    "sgn": _sign,
    "angle": _angle,
    "_conj_physical": kr.conj,
    "exp2": lambda x: kr.pow(2, x),
    "frac": lambda x: x - kr.trunc(x),
}
_COMPARISONS: dict[str, Binary] = {
    "eq": kr.equal,
    "ne": kr.not_equal,
    "lt": kr.less,
    "le": kr.less_equal,
    "gt": kr.greater,
    "ge": kr.greater_equal,
}
_BINARY: dict[str, Binary] = {
    **_COMPARISONS,
    "atan2": kr.atan2,
    "bitwise_and": kr.bitwise_and,
    "bitwise_or": kr.bitwise_or,
    "bitwise_xor": kr.bitwise_xor,
    "bitwise_left_shift": kr.bitwise_left_shift,
    "bitwise_right_shift": kr.bitwise_right_shift,
    "__lshift__": kr.bitwise_left_shift,
    "__rshift__": kr.bitwise_right_shift,
    "copysign": kr.copysign,
    "floor_divide": kr.floor_divide,
    "fmax": _ignoring_nan(kr.maximum),
    "fmin": _ignoring_nan(kr.minimum),
    "fmod": formulas.truncated_remainder,
    "hypot": kr.hypot,
    "logaddexp": kr.logaddexp,
    "maximum": kr.maximum,
    "minimum": kr.minimum,
    "nextafter": kr.nextafter,
    "remainder": kr.remainder,
}
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")


def _of_truths(function: Callable[..., kr.Tensor]) -> Callable[..., kr.Tensor]:
    return lambda *tensors: function(*(as_tensor(x, kr.bool) for x in tensors))


for _name, _function in _UNARY.items():
    mapping(getattr(aten, _name).default, promote=True)(_function)
for _name, _function in _BINARY.items():
    mapping(*overloads(getattr(aten, _name)), promote=True)(_on(_pair, _function))
for _name in _LOGICAL:
    mapping(getattr(aten, _name).default, promote=False)(_of_truths(getattr(kr, _name)))

multiply = mapping(aten.mul.Tensor, aten.mul.Scalar, promote=True)(_on(_unrounded, kr.multiply))


def _scaled(combine: Binary) -> Callable[..., kr.Tensor]:
    def scaled(a: Operand, b: Operand, alpha: complex = 1) -> kr.Tensor:
        if alpha == 1:
            return combine(*_unrounded(a, b))
        term = multiply(widen(b), _checked(alpha, b)) if isinstance(b, kr.Tensor) else b * alpha
        return combine(*_pair(widen(a), term))

    return scaled


mapping(aten.add.Tensor, aten.add.Scalar, promote=True)(_scaled(kr.add))
subtract = mapping(aten.sub.Tensor, aten.sub.Scalar, promote=True)(_scaled(kr.subtract))


@mapping(aten.rsub.Tensor, aten.rsub.Scalar, promote=True)
def rsub(a: Operand, b: Operand, alpha: complex = 1) -> kr.Tensor:
    return subtract(b, a, alpha)


@mapping(*overloads(aten.div), promote=True)
def divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> kr.Tensor:
    a, b = _unrounded(a, b)
    if rounding_mode is None:
        return kr.divide(a, b)
    if rounding_mode == "floor":
        return kr.floor_divide(a, b)
    return formulas.truncated_divide(a, b)


_POWERS: dict[complex, Callable[[kr.Tensor], kr.Tensor]] = {
    1: lambda x: x,
    2: kr.square,
    3: rounding_once(lambda x: x * x * x),
    0.5: kr.sqrt,
    -0.5: lambda x: 1 / kr.sqrt(x) if kind(x) == "c" else kr.rsqrt(x),
    -1: kr.reciprocal,
}


@mapping(*overloads(aten.pow), promote=True)
def power(base: Operand, exponent: Operand) -> kr.Tensor:
    if isinstance(exponent, int) and exponent < 0 and kind(base) in "iu":
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](base)
    return kr.pow(*_unrounded(base, _checked(exponent, base)))


@mapping(aten.round.default, aten.round.decimals)
def round_(x: kr.Tensor, decimals: int = 0) -> kr.Tensor:
    if not decimals:
        return kr.round(x)
    x, unit = widen(x), 10.0 ** abs(decimals)
    return kr.round(x * unit) / unit if decimals > 0 else kr.round(x / unit) * unit


@mapping(aten.clamp.default, aten.clamp.Tensor, promote=True)
def clamp(x: kr.Tensor, low: Operand, high: Operand) -> kr.Tensor:
    return kr.clip(x, _checked(low, x), _checked(high, x))


mapping(*overloads(aten.clamp_min), promote=True)(lambda x, low: kr.maximum(x, _checked(low, x)))
mapping(*overloads(aten.clamp_max), promote=True)(lambda x, high: kr.minimum(x, _checked(high, x)))
mapping(aten.hardtanh.default, promote=True)(clamp)


@mapping(aten.threshold.default, promote=True)
def threshold(x: kr.Tensor, limit: float, value: float) -> kr.Tensor:
    return kr.where(x <= element(limit, x.dtype), element(value, x.dtype), x)


@mapping(aten.where.self, promote=True)
def where(condition: kr.Tensor, a: Operand, b: Operand) -> kr.Tensor:
    return kr.where(as_dtype(condition, kr.bool), *_pair(a, b))


@mapping(aten.masked_fill.Scalar, aten.masked_fill.Tensor, promote=False)
def masked_fill(x: kr.Tensor, mask: kr.Tensor, value: Operand) -> kr.Tensor:
    filler = as_dtype(value, x.dtype) if isinstance(value, kr.Tensor) else element(value, x.dtype)
    return kr.where(mask, filler, x)


@mapping(aten.lerp.Scalar, aten.lerp.Tensor, promote=True)
@rounding_once
def lerp(start: kr.Tensor, end: kr.Tensor, weight: Operand) -> kr.Tensor:
    """Steps from the nearer end, so that the weights 0 and 1 are exact."""
    span = end - start
    if isinstance(weight, kr.Tensor):
        return kr.where(abs(weight) < 0.5, start + span * weight, end - span * (1 - weight))
    stepped: kr.Tensor = start + span * weight if abs(weight) < 0.5 else end - span * (1 - weight)
    return stepped


@mapping(aten.addcmul.default, promote=True)
@rounding_once
def addcmul(x: kr.Tensor, a: kr.Tensor, b: kr.Tensor, *, value: complex) -> kr.Tensor:
    return x + (a if value == 1 else multiply(a, value)) * b


@mapping(aten.addcdiv.default, promote=True)
@rounding_once
def addcdiv(x: kr.Tensor, a: kr.Tensor, b: kr.Tensor, *, value: complex) -> kr.Tensor:
    return x + (a if value == 1 else a * value) / b


@mapping(aten.ldexp.Tensor, promote=True)
@rounding_once
def ldexp(x: kr.Tensor, exponent: kr.Tensor) -> kr.Tensor:
    return x * kr.pow(2, exponent)


@mapping(aten.nan_to_num.default, promote=False)
def nan_to_num(x: kr.Tensor, nan: float | None, high: float | None, low: float | None) -> kr.Tensor:
    decline_unless(kind(x) != "c", "the parts of a complex number are replaced one by one")
    return kr.nan_to_num(x, nan=nan or 0, posinf=high, neginf=low)
