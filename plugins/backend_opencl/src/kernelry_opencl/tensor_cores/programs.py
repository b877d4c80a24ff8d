"""The variants of the tensor-core product, and building them."""

import dataclasses
from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

import kernelry as kr
import kernelry_portable as kp

if TYPE_CHECKING:
    from kernelry_opencl.backend import OpenCLBackend

PASS_THREADS = 256
_PRODUCT_SCALARS = "rows inner columns a_pitch b_pitch a_batch_step b_batch_step steps"


class Variant(NamedTuple):
    """An instruction ("wgmma" or "mma") with its tile and pipeline.

    `speed` is its rate on a large product relative to the other variants, and `resident` how many
    of its groups fit on a multiprocessor at once.
    """

    instruction: str
    rows: int
    columns: int
    stages: int
    in_flight: int
    speed: float
    resident: int

    @property
    def threads(self) -> int:
        return self.rows * 2 if self.instruction == "wgmma" else 128


class Layout(NamedTuple):
    """What a program is built for, besides its variant."""

    dtype: kr.DType
    a_inner_major: bool
    b_inner_major: bool
    half_result: bool


HOPPER_VARIANTS = (
    Variant("wgmma", 128, 256, 4, 1, 1.0, 1),
    Variant("wgmma", 128, 192, 5, 1, 0.88, 1),
    Variant("wgmma", 128, 128, 3, 0, 0.8, 2),
    Variant("wgmma", 64, 64, 3, 0, 0.5, 4),
)
# The last needs only the 48 KB of shared memory that the driver admits to.
AMPERE_VARIANTS = (Variant("mma", 128, 128, 2, 0, 0.4, 2), Variant("mma", 128, 64, 2, 0, 0.3, 3))


def variants_for(backend: "OpenCLBackend", dtype: kr.DType) -> tuple[Variant, ...]:
    """The variants that this device should be able to run."""
    generation = backend.nvidia_generation
    hopper = HOPPER_VARIANTS if generation == 9 and dtype == kr.float16 else ()
    return hopper + AMPERE_VARIANTS if generation >= 8 else ()


def product_shader(variant: Variant, layout: Layout) -> kp.Shader:
    """The source and arguments of a product."""
    definitions: dict[str, object] = {
        "TILE_ROWS": variant.rows,
        "TILE_COLUMNS": variant.columns,
        "THREADS": variant.threads,
        "STAGES": variant.stages,
        "IN_FLIGHT": variant.in_flight,
        "ELEMENT_BYTES": layout.dtype.itemsize,
        "A_INNER_MAJOR": int(layout.a_inner_major),
        "B_INNER_MAJOR": int(layout.b_inner_major),
        "HALF_RESULT": int(layout.half_result),
    }
    if variant.instruction == "wgmma":
        definitions |= _wgmma_statements(variant.columns, layout)
    return kp.Shader(
        _source(definitions, "tiles.cl", f"{variant.instruction}.cl"),
        (
            kp.Binding("a", layout.dtype),
            kp.Binding("b", layout.dtype),
            kp.Binding("result", kr.float16 if layout.half_result else kr.float32, True),
        ),
        _integers(_PRODUCT_SCALARS),
        (variant.threads, 1, 1),
        name=f"BatchMatMul ({variant.instruction} {variant.rows}x{variant.columns})",
    )


def build_product(backend: "OpenCLBackend", variant: Variant, layout: Layout) -> kp.Program:
    """Compile a product; for wgmma, twice, with its PTX retargeted in between."""
    shader = product_shader(variant, layout)
    program = backend.compile_shader(shader)
    if variant.instruction != "wgmma":
        return program
    ptx = program.binary.replace(b".target sm_90", b".target sm_90a").replace(b"//HOPPER ", b"")
    return backend.program_from_binary(shader, ptx)


def pass_shader(entry: str, dtype: kr.DType) -> kp.Shader:
    """The shader "pad" or "add_up"."""
    shader = kp.Shader(
        _source({"ELEMENT_BYTES": dtype.itemsize}, "passes.cl"),
        (
            kp.Binding("source", dtype if entry == "pad" else kr.float32),
            kp.Binding("target", dtype, True),
        ),
        _integers("length pitch count" if entry == "pad" else "splits count"),
        (PASS_THREADS, 1, 1),
    )
    return dataclasses.replace(shader, entry=entry, name=f"BatchMatMul ({entry})")


def _wgmma_statements(columns: int, layout: Layout) -> dict[str, str]:
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    transposes = f"{int(not layout.a_inner_major)}, {int(not layout.b_inner_major)}"
    multiply = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 "
        f"{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, {transposes};"
    )
    return {
        "MULTIPLY(x, y)": f'asm volatile("//HOPPER {multiply}" : {sums} : "l"(x), "l"(y))',
        "FINISH": f'asm volatile("//HOPPER wgmma.wait_group.sync.aligned 0;" : {sums} :: "memory")',
    }


def _source(definitions: dict[str, object], *files: str) -> str:
    folder = resources.files(__package__)
    lines = [f"#define {name} {value}" for name, value in definitions.items()]
    return "\n".join([*lines, *(folder.joinpath(name).read_text("utf-8") for name in files)])


def _integers(names: str) -> tuple[kp.Scalar, ...]:
    return tuple(kp.Scalar(name, kr.int32) for name in names.split())
