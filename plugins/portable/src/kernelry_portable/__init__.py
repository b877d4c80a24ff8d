"""The kernel language of kernelry, its portable kernels and the base of shader backends."""

from kernelry_portable.declarations import (
    elementwise as elementwise,
    group_kernel as group_kernel,
    kernel as kernel,
    plan as plan,
)
from kernelry_portable.inspection import (
    dialects as dialects,
    evaluate as evaluate,
    source as source,
)
from kernelry_portable.language import control as _control, ir as _ir, logic as _logic
from kernelry_portable.language.builder import KernelSourceError as KernelSourceError
from kernelry_portable.language.control import (
    Var as Var,
    break_if as break_if,
    otherwise as otherwise,
    var as var,
    when as when,
)
from kernelry_portable.language.exponential import (
    acosh as acosh,
    asinh as asinh,
    atanh as atanh,
    cosh as cosh,
    erf as erf,
    erfc as erfc,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    fast_exp as fast_exp,
    fast_tanh as fast_tanh,
    hypot as hypot,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    power as power,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sinh as sinh,
    softplus as softplus,
    sqrt as sqrt,
    tanh as tanh,
)
from kernelry_portable.language.groups import (
    Group as Group,
    barrier as barrier,
    group_reduce as group_reduce,
    group_scan as group_scan,
    shared as shared,
)
from kernelry_portable.language.indexing import (
    ravel as ravel,
    strided as strided,
    unravel as unravel,
)
from kernelry_portable.language.logic import (
    ceil as ceil,
    clip as clip,
    copysign as copysign,
    fast_maximum as fast_maximum,
    fast_minimum as fast_minimum,
    floor as floor,
    fma as fma,
    fmod as fmod,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    maximum as maximum,
    minimum as minimum,
    multiply_high as multiply_high,
    rint as rint,
    sign as sign,
    signbit as signbit,
    trunc as trunc,
    where as where,
)
from kernelry_portable.language.marks import dynamic as dynamic, static as static
from kernelry_portable.language.memory import Input as Input, Output as Output
from kernelry_portable.language.trigonometry import (
    acos as acos,
    asin as asin,
    atan as atan,
    atan2 as atan2,
    cos as cos,
    sin as sin,
    tan as tan,
)
from kernelry_portable.language.values import Operand as Operand, Value as Value, value as value
from kernelry_portable.planning.passes import Array as Array
from kernelry_portable.planning.plan import Plan as Plan
from kernelry_portable.randomness import random_bits as random_bits
from kernelry_portable.rendering.c99 import C99 as C99
from kernelry_portable.rendering.dialect import (
    Declaration as Declaration,
    Dialect as Dialect,
    Listing as Listing,
    calls as calls,
)
from kernelry_portable.runtime import *  # noqa: F403

# These shadow built-in names, as NumPy's do, so their own modules call them something else.
abs = _logic.absolute
range = _control.loop
bool = _ir.BOOL
int32 = _ir.INT32
uint32 = _ir.UINT32
float16 = _ir.FLOAT16
float32 = _ir.FLOAT32
