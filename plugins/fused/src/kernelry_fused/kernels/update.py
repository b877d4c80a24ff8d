"""What an optimiser does with gradients: their norm, clipping, and updates in place."""

import functools
import math
import operator
from typing import Any

import kernelry as kr
from kernelry.authoring import require
from kernelry_fused.kernels.checks import cast, require_floats, require_shape, wide_dtype, widen


@kr.spec
def GlobalNorm(tensors: list[kr.Meta]) -> kr.Meta:
    """The Euclidean norm of all the elements of some tensors, in float32 at least."""
    require(len(tensors) > 0, "there must be at least one tensor")
    for tensor in tensors:
        require_floats(tensors=tensor)
    return kr.Meta((), wide_dtype(kr.result_type(*(tensor.dtype for tensor in tensors))))


@kr.spec
def ClipByNorm(x: kr.Meta, norm: kr.Meta, *, max_norm: float) -> kr.Meta:
    """`x`, scaled down by as much as it takes to bring the 0-d `norm` within `max_norm`."""
    require_floats(x=x, norm=norm)
    require_shape((), norm=norm)
    require(0 < max_norm < math.inf, f"max_norm must be finite and above 0, not {max_norm}")
    return x


@kr.spec(donates={"parameter": 0, "mean": 1, "variance": 2})
def AdamWUpdate(
    parameter: kr.Meta,
    gradient: kr.Meta,
    mean: kr.Meta,
    variance: kr.Meta,
    controls: kr.Meta,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[kr.Meta, ...]:
    """The parameter and its two moments after a step of AdamW.

    `controls` holds the three numbers that change from step to step: the learning rate, the step's
    number from 1, and a factor for the gradient. A factor of 0 skips the step, whatever the
    gradient holds.
    """
    require_floats(
        parameter=parameter, gradient=gradient, mean=mean, variance=variance, controls=controls
    )
    require_shape(parameter.shape, gradient=gradient, mean=mean, variance=variance)
    require_shape((3,), controls=controls)
    require(0 <= beta1 < 1 and 0 <= beta2 < 1, "beta1 and beta2 must be at least 0 and below 1")
    require(epsilon >= 0 and weight_decay >= 0, "epsilon and weight_decay must be at least 0")
    return parameter, mean, variance


# A formula -> the least and the most terms that it takes after `x`.
_TERMS = {"add": (1, 2), "sub": (1, 2), "mul": (1, 1), "div": (1, 1), "lerp": (2, 2)}
_TERMS |= {"addcmul": (3, 3), "addcdiv": (3, 3)}


@kr.spec(donates={"x": 0})
def UpdateElements(
    x: kr.Meta, operands: list[kr.Meta], numbers: kr.Meta | None = None, *, formula: str
) -> kr.Meta:
    """`x` after one step of arithmetic, in float32 at least.

    The terms `a`, `b` and `c` are the operands, which are like `x`, and then the elements of the
    vector `numbers`. The formulas are "add" (`x + a * b`), "sub" (`x - a * b`), in which `b` may be
    left out, "mul" (`x * a`), "div" (`x / a`), "lerp" (`x + (a - x) * b`), "addcmul"
    (`x + a * b * c`) and "addcdiv" (`x + a / b * c`).
    """
    require_floats(x=x, numbers=numbers)
    require(all(each == x for each in operands), f"each operand must be like x, {x}")
    require(numbers is None or numbers.ndim == 1, "numbers must be a vector")
    require(formula in _TERMS, f"formula must be one of {sorted(_TERMS)}, not {formula!r}")
    (least, most), count = _TERMS[formula], len(operands) + (numbers.size if numbers else 0)
    require(least <= count <= most, f"{formula} takes {least} to {most} terms, not {count}")
    return x


def updated_element(where: Any, formula: str, x: Any, a: Any, b: Any = None, c: Any = None) -> Any:
    """A formula of `UpdateElements`, of tensors or of a portable kernel's values."""
    match formula:
        case "add" | "sub":
            term = a if b is None else a * b
            return x + term if formula == "add" else x - term
        case "mul" | "div":
            return x * a if formula == "mul" else x / a
        case "lerp":  # From the nearer end, so that the weights 0 and 1 are exact.
            return where(abs(b) < 0.5, x + (a - x) * b, a - (a - x) * (1 - b))
    return x + (a * b if formula == "addcmul" else a / b) * c


def log_of_beta(beta: float) -> float:
    """The `r` for which `-expm1(r * step)` is Adam's bias correction, without cancellation."""
    return math.log(max(beta, 1e-30))


@kr.composite(GlobalNorm)
def _global_norm(call: kr.KernelCall, tensors: list[kr.Tensor]) -> kr.Tensor:
    sums = (kr.sum(kr.square(kr.reshape(widen(x), (x.size,)))) for x in tensors)
    return kr.sqrt(functools.reduce(operator.add, sums))


@kr.composite(ClipByNorm)
def _clip_by_norm(call: kr.KernelCall, x: kr.Tensor, norm: kr.Tensor) -> kr.Tensor:
    limit = call.attrs["max_norm"]
    return cast(widen(x) * (limit / kr.maximum(widen(norm), limit)), x.dtype)


@kr.composite(AdamWUpdate)
def _adamw_update(
    call: kr.KernelCall,
    parameter: kr.Tensor,
    gradient: kr.Tensor,
    mean: kr.Tensor,
    variance: kr.Tensor,
    controls: kr.Tensor,
) -> tuple[kr.Tensor, ...]:
    beta1, beta2 = call.attrs["beta1"], call.attrs["beta2"]
    rate, step, factor = kr.unstack(widen(controls))
    gradient = widen(gradient) * factor
    new_mean = beta1 * widen(mean) + (1 - beta1) * gradient
    new_variance = beta2 * widen(variance) + (1 - beta2) * gradient * gradient
    spread = kr.sqrt(new_variance / -kr.expm1(step * log_of_beta(beta2))) + call.attrs["epsilon"]
    direction = new_mean / -kr.expm1(step * log_of_beta(beta1)) / spread
    moved = widen(parameter) * (1 - rate * call.attrs["weight_decay"]) - rate * direction
    changes = (parameter, moved), (mean, new_mean), (variance, new_variance)
    return tuple(kr.where(factor == 0, old, cast(new, old.dtype)) for old, new in changes)


@kr.composite(UpdateElements)
def _update_elements(
    call: kr.KernelCall, x: kr.Tensor, operands: list[kr.Tensor], numbers: kr.Tensor | None
) -> kr.Tensor:
    listed = () if numbers is None else kr.unstack(cast(numbers, wide_dtype(x.dtype)))
    terms = map(widen, (x, *operands, *listed))
    return cast(updated_element(kr.where, call.attrs["formula"], *terms), x.dtype)
