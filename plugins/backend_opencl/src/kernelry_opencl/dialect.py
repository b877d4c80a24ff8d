"""How OpenCL C 1.2 spells the kernel language."""

from collections.abc import Container
from typing import Any

import kernelry_portable as kp
from kernelry_opencl.extensions import with_extensions, with_ptx
from kernelry_opencl.fragments import with_fragments
from kernelry_opencl.hopper import FIRST_BUILD
from kernelry_opencl.warpgroups import with_warpgroups

_SHORT_INTEGERS = {"int8": "char", "uint8": "uchar", "int16": "short", "uint16": "ushort"}
_LONG_TYPES = {"int64": "long", "uint64": "ulong", "float64": "double"}
_TYPES = {
    **_SHORT_INTEGERS,
    "uint32": "uint",
    "float16": "half",
    "int32x4": "int4",
    "uint32x4": "uint4",
    "float32x4": "float4",
}
_ALL_TYPES = {**kp.C99.types, **_TYPES, **_LONG_TYPES}

_ATOMIC = "{{type}} {{name}} = {}((volatile __{{space}} {{type}} *){{memory}} + {{index}}, {{0}});"

# The built-in functions have error bounds in the standard and handle every edge case.
_TEMPLATES = {
    # PoCL's math library gives garbage for a NaN that is known when compiling. The offset is 0.
    "literal.bits": "as_float({0} + (uint)get_global_offset(0))",
    "bitcast": "as_{type}({0})",
    "bitcast.float32": None,
    "bitcast_to_float": "as_float({0})",
    "min.float32": "fmin({0}, {1})",
    "max.float32": "fmax({0}, {1})",
    "fast_exp": "native_exp({0})",
    "fast_exp2": "native_exp2({0})",
    "fast_reciprocal": "native_recip({0})",
    "multiply_high": "mul_hi({0}, {1})",
    "power": "pow({0}, {1})",
    "isnan": "(isnan({0}) != 0)",
    **kp.calls("round_to_half", "half_from_bits"),
    **kp.calls("fabs", "floor", "ceil", "trunc", "rint", "sqrt", "rsqrt"),
    **kp.calls("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    **kp.calls("sin", "cos", "tan", "asin", "acos", "atan"),
    **kp.calls("sinh", "cosh", "asinh", "acosh", "atanh"),
    **kp.calls("min", "max", "fmod", "hypot", "atan2", arity=2),
    **kp.calls("fma", arity=3),
    "vector": "({vector})({0}, {1}, {2}, {3})",
    "load4": "((const __{space} {vector} *){memory})[{index}]",
    "store4": "((__{space} {vector} *){memory})[{index}] = {0};",
    "store.vector": "{memory}[{index}] = {0};",
    # These need no extension, which NVIDIA's driver lacks.
    "load.float16": "vload_half({index}, {memory})",
    "load4.float16": "vloada_half4({index}, {memory})",
    "store.float16": "vstore_half_rte({0}, {index}, {memory});",
    "store.vector.float16": "vstore_half_rte({0}, {index}, {memory});",
    "store4.float16": "vstorea_half4_rte({0}, {index}, {memory});",
    **{
        f"load4.{dtype}": f"convert_int4(((const __{{space}} {name}4 *){{memory}})[{{index}}])"
        for dtype, name in _SHORT_INTEGERS.items()
    },
    **{
        f"store4.{dtype}": (
            f"((__{{space}} {name}4 *){{memory}})[{{index}}] = convert_{name}4({{0}});"
        )
        for dtype, name in _SHORT_INTEGERS.items()
    },
    "low_word": "(uint)as_ulong({0})",
    "high_word": "(uint)(as_ulong({0}) >> 32)",
    "pair": "as_{type}(upsample((uint){1}, (uint){0}))",
    **{op: _ATOMIC.format(op) for op in ("atomic_add", "atomic_max", "atomic_min")},
    "atomic_add.float32": "float {name} = add_float({memory} + {index}, {0});",
    **{
        f"{op}.float32": (
            "float {name}; {{"
            " volatile __{space} uint *place = (volatile __{space} uint *){memory} + {index};"
            " for (uint bits = as_uint({0}), seen = atomic_add(place, 0u);;) {{"
            " {name} = as_float(seen);"
            f" if (rank(seen, {flip}) >= rank(bits, {flip})) break;"
            " uint found = atomic_cmpxchg(place, seen, bits);"
            " if (found == seen) break; seen = found; }} }}"
        )
        for op, flip in {"atomic_max": "0u", "atomic_min": "~0u"}.items()
    },
    "shared_barrier": "barrier(CLK_LOCAL_MEM_FENCE);",
    "barrier": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
}

_INT64_TEMPLATES = {
    "literal.int64": "{0}L",
    "literal.uint64": "{0}UL",
    # Signed overflow is undefined.
    **{
        f"{op}.int64": f"(long)((ulong){{0}} {symbol} (ulong){{1}})"
        for op, symbol in {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}.items()
    },
}

_DOUBLE_FUNCTIONS = (
    *("min", "max", "isnan", "fma", "ceil", "trunc", "rint", "power", "hypot"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "fmod"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
)
_FLOAT64_TEMPLATES = {
    "literal.float64": "{0}",
    "literal.bits.float64": "as_double(upsample({1} + (uint)get_global_offset(0), {0}))",
    **{
        f"{op}.float64": _TEMPLATES.get(f"{op}.float32", _TEMPLATES[op]) for op in _DOUBLE_FUNCTIONS
    },
}

# Orders floats by their bits, upwards or flipped, with a NaN at the top either way.
_RANK = """\
uint rank(uint bits, uint flip) {
  uint ordered = bits ^ (as_uint(as_int(bits) >> 31) | 0x80000000u);
  return (bits & 0x7fffffffu) > 0x7f800000u ? ~0u : ordered ^ flip;
}
"""
_HELPERS = {
    **dict.fromkeys(("atomic_max.float32", "atomic_min.float32"), _RANK),
    "half_from_bits": """\
float half_from_bits(uint code) {
  ushort bits = code;
  return vload_half(0, (const half *)&bits);
}
""",
    "round_to_half": """\
float round_to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return vload_half(0, (const half *)&bits);
}
""",
    "atomic_add.float32": """\
float add_float(__global float *place, float amount) {
  volatile __global uint *bits = (volatile __global uint *)place;
  uint expected, seen = *bits;
  do {
    expected = seen;
    seen = atomic_cmpxchg(bits, expected, as_uint(as_float(expected) + amount));
  } while (seen != expected);
  return as_float(seen);
}
""",
}

# NVIDIA's compiler takes inline PTX, which reaches instructions that OpenCL C has no name for.
_NVIDIA_TEMPLATES = {
    "literal.bits": "as_float({0})",
    # The native_ functions spend several instructions on denormal numbers.
    **kp.calls("fast_exp", "fast_exp2", "fast_reciprocal"),
    # Four halves move as one integer, so that they are one access whatever the library does.
    "load4.float16": "unpack_halves(((const __{space} ulong *){memory})[{index}])",
    "store4.float16": "((__{space} ulong *){memory})[{index}] = pack_halves({0});",
}
_NVIDIA_HELPERS = {
    "load4.float16": """\
float4 unpack_halves(ulong bits) {
  float x, y, z, w;
  asm("{ .reg .b16 a, b, c, d; mov.b64 {a, b, c, d}, %4;"
      " cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d; }"
      : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(bits));
  return (float4)(x, y, z, w);
}
""",
    "store4.float16": """\
ulong pack_halves(float4 v) {
  ulong bits;
  asm("{ .reg .b16 a, b, c, d; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2;"
      " cvt.rn.f16.f32 c, %3; cvt.rn.f16.f32 d, %4; mov.b64 %0, {a, b, c, d}; }"
      : "=l"(bits) : "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
  return bits;
}
""",
    "round_to_half": """\
float round_to_half(float x) {
  float y;
  asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %1; cvt.f32.f16 %0, h; }" : "=f"(y) : "f"(x));
  return y;
}
""",
    "fast_exp": """\
float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695f));
  return x;
}
""",
    "fast_exp2": """\
float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
""",
    "fast_reciprocal": """\
float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
""",
    "atomic_add.float32": """\
float add_float(__global float *place, float amount) {
  float old;
  asm volatile("atom.global.add.f32 %0, [%1], %2;"
               : "=f"(old) : "l"(place), "f"(amount) : "memory");
  return old;
}
""",
}


def pointer_type(array: kp.Declaration) -> str:
    """How a buffer is declared, up to its name."""
    element = _ALL_TYPES[array.element]
    return f"__global {element} *" if array.is_written else f"__global const {element} *restrict "


def _declare_shared(array: kp.Declaration, alignment: int) -> str:
    name, extent = array.name, f"[{array.size}] __attribute__((aligned({alignment})));"
    if array.element != "float16":
        return f"  __local {_ALL_TYPES[array.element]} {name}{extent}"
    # Without an extension, `half` is only a type to point to.
    pointer = f"__local half *{name} = (__local half *){name}_bits;"
    return f"  __local ushort {name}_bits{extent}\n  {pointer}"


def _frame(listing: kp.Listing) -> str:
    types = _ALL_TYPES
    suffixes = [""] if listing.copies == 1 else [f"_{copy}" for copy in range(listing.copies)]
    parameters = [
        pointer_type(array) + array.name + suffix
        for suffix in suffixes
        for array in listing.buffers
    ]
    parameters += [f"const {types[dtype]} {name}" for name, dtype in listing.scalars]
    is_wide = "matrix_begin" in listing.templates_used
    lines = [
        f"{listing.helpers}__attribute__((reqd_work_group_size({listing.group_size}, 1, 1)))",
        f"__kernel void run({', '.join(parameters)}) {{",
        # The swizzle that `wgmma` reads follows the bits of an address.
        *(_declare_shared(array, 1024 if is_wide else 16) for array in listing.shared),
        *[f'  asm volatile("{FIRST_BUILD}");'] * is_wide,
        "  const int group = get_group_id(1) * get_num_groups(0) + get_group_id(0);",
        "  const int thread = get_local_id(0);",
    ]
    for array in listing.buffers if listing.copies > 1 else ():
        choices = (
            f"get_group_id(2) == {k} ? {array.name}_{k} : " for k in range(1, listing.copies)
        )
        lines.append(f"  {pointer_type(array)}{array.name} = {''.join(choices)}{array.name}_0;")
    if listing.threads is None:
        lines.append(f"  const int index = group * {listing.group_size} + thread;")
    if listing.bound:
        lines.append(f"  if ({'group' if listing.threads else 'index'} >= {listing.bound}) return;")
    return "\n".join([*lines, listing.body, "}", ""])


_WORDS = kp.C99.extended(
    "opencl",
    frame=_frame,
    types=_TYPES,
    templates=_TEMPLATES,
    helpers=_HELPERS,
    has_half=True,
    has_copies=True,
    has_short_shared=True,
)


def _with_long_types(features: Container[str]) -> kp.Dialect:
    dialect = _WORDS
    if "int64" in features:
        types = {name: _LONG_TYPES[name] for name in ("int64", "uint64")}
        dialect = dialect.extended("opencl", types=types, templates=_INT64_TEMPLATES)
    if "int64" in features and "float64" in features:
        dialect = dialect.extended("opencl", types=_LONG_TYPES, templates=_FLOAT64_TEMPLATES)
    return dialect


OPENCL = _with_long_types(_LONG_TYPES)


def dialect_for(backend: Any) -> kp.Dialect:
    """Return the dialect for a backend's device."""
    dialect = _with_long_types(backend.features)
    if "NVIDIA" not in backend.device.platform.name or backend.device.address_bits != 64:
        return with_extensions(dialect, backend.device)
    generation = backend.nvidia_generation
    chip = generation, backend.device.compute_capability_minor_nv if generation else 0
    return for_nvidia(dialect, chip, tf32=backend.tf32)


def for_nvidia(dialect: kp.Dialect, chip: tuple[int, int], *, tf32: bool = False) -> kp.Dialect:
    """Return a dialect with the inline PTX for a compute capability."""
    dialect = with_fragments(with_ptx(dialect), chip, tf32=tf32)
    dialect = with_warpgroups(dialect) if chip == (9, 0) else dialect
    return dialect.extended("opencl", templates=_NVIDIA_TEMPLATES, helpers=_NVIDIA_HELPERS)
