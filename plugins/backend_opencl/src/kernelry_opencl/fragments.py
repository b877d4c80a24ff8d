"""NVIDIA's `mma.sync` from Ampere on, as the matrix instructions of tiles.

A fragment is 16 by 16, which is two instructions side by side. Inline PTX is not documented
behaviour of the driver, but the language checks fragments before it first uses them.
"""

import kernelry_portable as kp

LANES = ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))
ELEMENTS = ((0, 1), (8, 0), (0, 8))
# By the operands' dtype: its name in PTX, and the depth of one instruction.
_KINDS = {"float16": ("f16", 16), "bfloat16": ("bf16", 16), "float32": ("tf32", 8)}
# The driver reports 48 KB of shared memory, and gives more. These chips have over 160.
_ROOMY_CHIPS = {(8, 0), (8, 7), (9, 0), (10, 0)}

_TEMPLATES = {
    "matrix_zeros": "float8 {name} = 0.0f;",
    "matrix_sums": "float8 {name} = (float8)({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7});",
    "matrix_element": "{0}.s{1}",
    "matrix_a": "uint4 {name} = (uint4)({0}, {1}, {2}, {3});",
    "matrix_assign": "{0} = {1};",
    "matrix_address": "__global const void *{name} = {memory} + ({0});",
    "matrix_copy": "copy_16_bytes({memory} + ({0}), {1}, {2});",
    "matrix_commit": 'asm volatile("cp.async.commit_group;" ::: "memory");',
    "matrix_wait": 'asm volatile("cp.async.wait_group {0};" ::: "memory");',
}
_HELPERS = {
    # With a size of 0 nothing is read, so the address may be anything.
    "matrix_copy": """\
void copy_16_bytes(__local void *target, __global const void *source, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((uint)(size_t)target), "l"(source), "r"(is_wanted ? 16 : 0) : "memory");
}
"""
}

_MULTIPLY = """\
float8 multiply_{kind}(float8 sums, uint4 a, uint4 b) {{
  float c0 = sums.s0, c1 = sums.s1, c2 = sums.s2, c3 = sums.s3;
  float c4 = sums.s4, c5 = sums.s5, c6 = sums.s6, c7 = sums.s7;
  asm volatile("{instruction}"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  asm volatile("{instruction}"
               : "+f"(c4), "+f"(c5), "+f"(c6), "+f"(c7)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.z), "r"(b.w));
  return (float8)(c0, c1, c2, c3, c4, c5, c6, c7);
}}
"""
_MMA = (
    "mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
    " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
)
_PACK = """\
uint pack_{kind}(float low, float high) {{
  uint both;
  asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}}
"""
# Each lane names 16 bytes of a line. The four blocks go down the fragment first, and then across.
_LOAD = """\
uint4 {function}(__local const uint *corner, int pitch) {{
  const uint lane = (uint)get_local_id(0) % 32;
  uint x, y, z, w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
               : "r"((uint)(size_t)corner + ({place}) * 4) : "memory");
  return (uint4)(x, y, z, w);
}}
"""
_PLACES = {
    "rows": "lane % 16 * pitch + lane / 16 * 4",
    "columns": "(lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 4",
}
# `outer` and `inner` are the steps in memory along the axis that is kept and the summed one.
_LOAD_TF32 = """\
uint to_tf32(float x) {
  uint bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}
uint4 load_tf32(__local const float *corner, int outer, int inner) {
  const uint lane = (uint)get_local_id(0) % 32;
  corner += lane / 4 * outer + lane % 4 * inner;
  return (uint4)(to_tf32(corner[0]), to_tf32(corner[8 * outer]),
                 to_tf32(corner[4 * inner]), to_tf32(corner[8 * outer + 4 * inner]));
}
"""

for _dtype, (_kind, _depth) in _KINDS.items():
    _key, _instruction = f"matrix_multiply.{_dtype}", _MMA.format(kind=_kind, depth=_depth)
    _TEMPLATES[_key] = f"{{0}} = multiply_{_kind}({{0}}, {{1}}, {{2}});"
    _HELPERS[_key] = _MULTIPLY.format(kind=_kind, instruction=_instruction)
    if _dtype != "float32":
        _TEMPLATES[f"pack_{_dtype}"] = f"pack_{_kind}({{0}}, {{1}})"
        _HELPERS[f"pack_{_dtype}"] = _PACK.format(kind=_kind)

for _operand, _order in (("a", "rows"), ("a", "columns"), ("b", "rows"), ("b", "columns")):
    _key, _function = f"matrix_load_{_operand}.{_order}", f"load_{_operand}_{_order}"
    _is_inner_major = (_operand == "a") == (_order == "rows")
    _TEMPLATES[_key] = f"uint4 {{name}} = {_function}({{memory}} + ({{0}}), {{1}});"
    _turn = "" if _is_inner_major else ".trans"
    _HELPERS[_key] = _LOAD.format(function=_function, turn=_turn, place=_PLACES[_order])
    _steps, _swizzle = "{1}, 1" if _is_inner_major else "1, {1}", ".xzyw" * (_operand == "b")
    _call = f"load_tf32({{memory}} + ({{0}}), {_steps}){_swizzle}"
    _TEMPLATES[f"{_key}.float32"] = f"uint4 {{name}} = {_call};"
    _HELPERS[f"{_key}.float32"] = _LOAD_TF32


def with_fragments(dialect: kp.Dialect, chip: tuple[int, int], *, tf32: bool) -> kp.Dialect:
    """Return a dialect with the matrix instructions of a compute capability."""
    if chip < (8, 0):
        return dialect
    # The first amount of shared memory that passes the check is used.
    amounts = (160 if chip in _ROOMY_CHIPS else 96, 72, 0)
    fragments = [
        kp.Fragments(dtype, 16, 16, depth, 32, LANES, ELEMENTS, shared_bytes=amount << 10)
        for dtype, (_, depth) in _KINDS.items()
        for amount in amounts
        if tf32 or dtype != "float32"
    ]
    return dialect.extended("opencl", templates=_TEMPLATES, helpers=_HELPERS, fragments=fragments)
