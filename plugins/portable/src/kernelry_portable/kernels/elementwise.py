"""Elementwise kernels. The care over NaN, signs and accuracy is in the language's functions."""

import functools
import operator
from collections.abc import Callable

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.division import divide
from kernelry_portable.language.formats import format_of
from kernelry_portable.language.values import decode, encode
from kernelry_standard import SELU_ALPHA, SELU_SCALE

_INT32_MAX = 2**31 - 1
_ADDENDS_PER_LAUNCH = 4


def _is_bool(x: kp.Value) -> bool:
    return bool(x.dtype == kp.bool)


def _rounding(function: Callable[[kp.Value], kp.Value]) -> Callable[..., kp.Value]:
    return lambda x: function(x) if x.dtype.kind in "fc" else x


def _log_add_exp(a: kp.Value, b: kp.Value) -> kp.Value:
    gap = kp.where(a == b, 0.0, kp.abs(a - b))  # equal infinities are no distance apart
    return kp.maximum(a, b) + kp.log1p(kp.exp(-gap))


def _next_after(a: kp.Value, b: kp.Value, *, out: kr.Meta) -> kp.Value:
    # Step through the bits, since a device may take subnormal numbers for zero.
    form, unsigned = format_of(out.dtype), kp.uint64 if a.dtype == kp.float64 else kp.uint32
    is_short, sign = form.bits < 32, 1 << form.bits - 1
    code, other = (form.encode(x) if is_short else x.bitcast(unsigned) for x in (a, b))
    size, other_size, same_sign = code & sign - 1, other & sign - 1, (code ^ other) & sign == 0
    moved = kp.where((size == 0) | (same_sign & (other_size > size)), size + 1, size - 1)
    moved |= kp.where(size == 0, other, code) & sign
    arrived = (size == other_size) & (same_sign | (size == 0))
    result = kp.where(arrived, b, form.decode(moved) if is_short else moved.bitcast(a.dtype))
    return kp.where(kp.isnan(a), a, kp.where(kp.isnan(b), b, result))


def _step(x: kp.Value, *, alpha: float) -> kp.Value:
    step = kp.where(x > 0, 1, kp.value(alpha, x.dtype))
    return kp.where(kp.isnan(x), x, step) if x.is_float else step


def _to_index(x: kp.Value) -> kp.Value:
    if x.dtype == kp.int64:
        x = kp.maximum(x, -_INT32_MAX - 1)
    return x if x.dtype == kp.int32 else kp.minimum(x, _INT32_MAX).astype(kp.int32)


_BODIES: dict[str, Callable[..., kp.Value]] = {
    "Abs": lambda x: x if _is_bool(x) else kp.abs(x),
    "Acos": kp.acos,
    "Acosh": kp.acosh,
    "Add": lambda a, b: a | b if _is_bool(a) else a + b,
    "Asin": kp.asin,
    "Asinh": kp.asinh,
    "Atan": kp.atan,
    "Atan2": kp.atan2,
    "Atanh": kp.atanh,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Cast": lambda x, *, out: x.astype(out.dtype),
    "Ceil": _rounding(kp.ceil),
    "ClipByValue": lambda x, *, clip_value_min, clip_value_max: kp.clip(
        x, clip_value_min, clip_value_max
    ),
    "CopySign": kp.copysign,
    "Cos": kp.cos,
    "Cosh": kp.cosh,
    "DivNoNan": lambda a, b: kp.where(b == 0, 0.0, a / b),
    "Elu": lambda x: kp.where(x > 0, x, kp.expm1(x)),
    "EluGrad": lambda dy, y: kp.where(y > 0, dy, dy * (y + 1)),
    "Equal": operator.eq,
    "Erf": kp.erf,
    "Exp": kp.exp,
    "Expm1": kp.expm1,
    "Floor": _rounding(kp.floor),
    "FloorDiv": operator.floordiv,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Hypot": kp.hypot,
    "Invert": operator.invert,
    "IsFinite": kp.isfinite,
    "IsInf": kp.isinf,
    "IsNan": kp.isnan,
    "LeakyRelu": lambda x, *, alpha: kp.where(x > 0, x, alpha * x),
    "LeftShift": operator.lshift,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Log": kp.log,
    "Log10": kp.log10,
    "Log1p": kp.log1p,
    "Log2": kp.log2,
    "LogAddExp": _log_add_exp,
    "LogicalAnd": operator.and_,
    "LogicalNot": operator.invert,
    "LogicalOr": operator.or_,
    "LogicalXor": operator.xor,
    "Maximum": lambda a, b: a | b if _is_bool(a) else kp.maximum(a, b),
    "Minimum": lambda a, b: a & b if _is_bool(a) else kp.minimum(a, b),
    "Mod": operator.mod,
    "Multiply": lambda a, b: a & b if _is_bool(a) else a * b,
    "Neg": operator.neg,
    "NextAfter": _next_after,
    "NotEqual": operator.ne,
    "Pow": kp.power,
    "Prelu": lambda x, alpha: kp.where(x > 0, x, alpha * x),
    "RealDiv": divide,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: kp.maximum(x, 0),
    "Relu6": lambda x: kp.clip(x, 0, 6),
    "ReluGrad": lambda dy, y: kp.where(y > 0, dy, 0.0),
    "RightShift": operator.rshift,
    "Round": _rounding(kp.rint),
    "Rsqrt": kp.rsqrt,
    "Select": kp.where,
    "Selu": lambda x: SELU_SCALE * kp.where(x > 0, x, SELU_ALPHA * kp.expm1(x)),
    "Sigmoid": kp.sigmoid,
    "SigmoidGrad": lambda dy, y: dy * y * (1 - y),
    "Sign": kp.sign,
    "SignBit": kp.signbit,
    "Sin": kp.sin,
    "Sinh": kp.sinh,
    "Softplus": kp.softplus,
    "Sqrt": kp.sqrt,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Step": _step,
    "Sub": operator.sub,
    "Tan": kp.tan,
    "Tanh": kp.tanh,
    "TanhGrad": lambda dy, y: dy * (1 - y * y),
    "ToIndex": _to_index,
    "Trunc": _rounding(kp.trunc),
}

for _name, _body in _BODIES.items():
    kp.elementwise(_name, derive=False)(_body)


@kp.kernel("Bitcast", derive=False)
def bitcast(i: kp.Value, x: kp.Input, *, out: kr.Meta) -> kp.Value:
    return decode(format_of(out.dtype), encode(format_of(x.dtype), x[i]))


def _add_all(i: kp.Value, addends: list[kp.Input]) -> kp.Value:
    return functools.reduce(operator.add, (x[i] for x in addends))


@kp.plan("AddN")
def add_n(plan: kp.Plan, tensors: list[kp.Array], *, out: kr.Meta) -> kp.Array:
    """Add a few at a time, so that any number of inputs needs few bindings and few programs."""
    partial = kr.Meta(out.shape, tensors[0].value_dtype)
    while len(tensors) > _ADDENDS_PER_LAUNCH:
        total = plan.map(_add_all, partial, tensors[:_ADDENDS_PER_LAUNCH])
        tensors = [total, *tensors[_ADDENDS_PER_LAUNCH:]]
    return tensors[0] if len(tensors) == 1 else plan.map(_add_all, out, tensors)


@kp.plan("Identity")
def identity(plan: kp.Plan, x: kp.Array) -> kp.Array:
    return x
