"""How C spells the kernel language.

`kp.C99` alone would do, since the language builds every function that a dialect leaves out. The C
library's own are shorter to compile.
"""

import kernelry_portable as kp

C_WITH_LIBM = kp.C99.extended(
    "c",
    templates={
        **kp.calls("ceil", "trunc", "rint", "exp2", "expm1", suffix="f"),
        **kp.calls("log", "log2", "log10", "log1p", suffix="f"),
        **kp.calls("sin", "cos", "tan", "asin", "acos", "atan", suffix="f"),
        **kp.calls("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", suffix="f"),
        **kp.calls("fmod", "hypot", "atan2", arity=2, suffix="f"),
        "power": "powf({0}, {1})",
        "multiply_high": "(unsigned)((unsigned long long){0} * {1} >> 32)",
    },
)
