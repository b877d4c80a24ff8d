"""Hopper's `wgmma`, as the wide matrix instructions of tiles.

Four warps run one together. Their sums lie as those of `mma.sync` do, one warp below the other.
The lines that begin with HOPPER are comments until `hopper.py` has retargeted the PTX.
"""

import functools

import kernelry_portable as kp
from kernelry_opencl.fragments import ELEMENTS, LANES

#: The dtypes that `wgmma` takes here, with their names in PTX.
KINDS = {"float16": "f16", "bfloat16": "bf16"}
_WIDTHS = (16, 32, 64, 128, 256)

# All numbers count 16 bytes. The mode of the swizzle follows from the length of the lines.
_DESCRIBE = """\
#define TURNS_a_rows 0
#define TURNS_a_columns 1
#define TURNS_b_rows 1
#define TURNS_b_columns 0
ulong describe(__local const uint *memory, uint corner, uint pitch, uint block) {
  const uint low = (((uint)(size_t)memory & 0x3FFFF) >> 4) + corner + (block << 16);
  return upsample(8 * pitch | (pitch == 8 ? 1u : pitch == 4 ? 2u : 3u) << 30, low);
}
"""


def _hopper(instruction: str, outputs: str = "", inputs: str = "") -> str:
    return f'asm volatile("//HOPPER {instruction};" : {outputs} : {inputs} : "memory");'


def _tied(name: str, count: int, constraint: str = "f") -> str:
    """Operands that keep the compiler from moving their uses across a statement."""
    return ", ".join(f'"+{constraint}"({name}[{k}])' for k in range(count))


def _declared(element: str, count: int, constraint: str) -> str:
    values, tied = ", ".join(f"{{{k}}}" for k in range(count)), _tied("{name}", count, constraint)
    return f'{element} {{name}}[] = {{{{{values}}}}}; asm volatile("" : {tied});'


def _multiply(kind: str, width: int, *, is_held: bool) -> str:
    """With the first operand in registers, or else in shared memory as the second is."""
    count = width // 2
    numbers = (f"%{k}" for k in range(count + 8))

    def take(length: int) -> str:
        return ", ".join(next(numbers) for _ in range(length))

    sums, a, b = f"{{{{{take(count)}}}}}", f"{{{{{take(4)}}}}}" if is_held else take(1), take(1)
    inputs = [f'"r"({{1}}[{k}])' for k in range(4)] if is_held else ['"l"({1})']
    turns = ['"n"(TURNS_a_{a_order})', '"n"(TURNS_b_{b_order})'][is_held:]
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind}"
    instruction = f"{name} {sums}, {a}, {b}, {{adds}}, 1, 1, {take(len(turns))}"
    return _hopper(instruction, _tied("{0}", count), ", ".join([*inputs, '"l"({2})', *turns]))


@functools.cache
def _templates() -> dict[str, str]:
    templates = {
        "matrix_a.wide": _declared("uint", 4, "r"),
        "matrix_element.wide": "{0}[{1}]",
        "matrix_begin": _hopper("wgmma.fence.sync.aligned; //RESIDENTS {residents}"),
        "matrix_end": _hopper("wgmma.commit_group.sync.aligned"),
        "matrix_publish": _hopper("fence.proxy.async.shared::cta"),
    }
    for operand in "ab":
        templates[f"matrix_load_{operand}.wide"] = (
            "ulong {name} = describe({memory}, {0}, {1},"
            f" TURNS_{operand}_{{order}} ? {{2}} : 1);"
        )
    for width in _WIDTHS:
        templates[f"matrix_sums.wide.{width}"] = _declared("float", width // 2, "f")
        wait = _hopper("wgmma.wait_group.sync.aligned {1}", _tied("{0}", width // 2))
        templates[f"matrix_finish.wide.{width}"] = wait
        for dtype, kind in KINDS.items():
            for form in "wide", "held":
                key = f"matrix_multiply.{form}.{dtype}.{width}"
                templates[key] = _multiply(kind, width, is_held=form == "held")
    return templates


def with_warpgroups(dialect: kp.Dialect) -> kp.Dialect:
    """Return a dialect that has `mma.sync`, with `wgmma` ahead of that."""
    lanes = (*LANES, (16, 0), (32, 0))
    wide = [
        kp.Fragments(dtype, 64, 16, 16, 128, lanes, ELEMENTS, 224 << 10, widest=_WIDTHS[-1])
        for dtype in KINDS
    ]
    return dialect.extended(
        "opencl",
        templates=_templates(),
        helpers={"matrix_load_b.wide": _DESCRIBE},
        fragments=[*wide, *dialect.fragments],
    )
