"""Dialects with matrix instructions that any OpenCL driver can run."""

import dataclasses
import re
from pathlib import Path

import kernelry_portable as kp

_ASM = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);$', re.DOTALL | re.MULTILINE)
_OPERAND = re.compile(r'"[=+]?[rfln]"\((.*?)\)\s*(?=, "|:(?= "|$)|$)', re.DOTALL)
_STATE = """
  __local uint board[2 * MOST_THREADS * POSTED];
  State state, *ptx = &state;
  state.board = board, state.thread = get_local_id(0);
  state.side = state.first = state.count = state.committed = 0;
  state.done = state.started = state.batches = 0;
"""


def _in_c(statement):
    """An asm statement as calls of the macros in ptx.cl."""
    operands, lines = _OPERAND.findall(statement[2]), []
    text = "".join(re.findall(r'"([^"]*)"', statement[1])).removeprefix("{ ").removesuffix(" }")
    text = re.sub(r"//HOPPER |exit; //FIRST BUILD|//RESIDENTS.*", "", text).replace("::", "_")
    # The sums of a wide instruction are one array, and its shape and dtype become operands.
    text = re.sub(
        r"wgmma.mma_async\S*n(\d+)k16.f32.(\w+)\S* \{.*?\}, (\{?)",
        lambda m: f"wgmma{'.held' * bool(m[3])} {m[1]}, {m[2].upper()}, &%0, ",
        text,
    )
    for instruction in filter(None, map(str.strip, text.split(";"))):
        name, _, rest = instruction.replace("mov.b64 {", "split.b64 {").partition(" ")
        rest = re.sub(r"[{}\[\]]", "", rest)
        rest = re.sub(r"%(\d+)", lambda number: f"({operands[int(number[1])]})", rest)
        declares = name == ".reg"
        lines.append(
            f"uint {rest.partition(' ')[2]};" if declares else f"{name.replace('.', '_')}({rest});"
        )
    return f"{{ {' '.join(lines)} }}"


def _without_ptx(source):
    for name in re.findall(r"^\w+ (\w+)\(", source, re.MULTILINE):
        source = re.sub(rf"(?<![\w.]){name}\(", f"{name}(ptx, ", source)
        source = re.sub(rf"^(\w+ {name}\()ptx", r"\1State *ptx", source, flags=re.MULTILINE)
    # PoCL aligns to 128 bytes at most.
    source = re.sub(
        r"__local uint (\w+)\[(\d+)\] __attribute__\(\(aligned\(1024\)\)\);",
        r"__local uint \1_room[\2 + 256], *\1 = \1_room + -(size_t)\1_room % 1024 / 4;",
        source,
    )
    source = re.sub(r"__kernel .*\{", lambda line: line[0] + _STATE, _ASM.sub(_in_c, source))
    return Path(__file__).with_name("ptx.cl").read_text("utf-8") + source


def _emulated(real):
    return dataclasses.replace(real, frame=lambda listing: _without_ptx(real.frame(listing)))


def nvidia(plain, **changes):
    """NVIDIA's own dialect, with each PTX instruction emulated."""
    from kernelry_opencl.dialect import for_nvidia

    return _emulated(for_nvidia(plain, (8, 6), tf32=True).extended("opencl", **changes))


def hopper(plain):
    """The same with `wgmma`, and nothing else that a product could fall back on."""
    from kernelry_opencl.dialect import for_nvidia

    real = for_nvidia(plain, (9, 0))
    wide = [dataclasses.replace(x, shared_bytes=96 << 10) for x in real.fragments if x.widest]
    return _emulated(dataclasses.replace(real, fragments=wide))


# Every thread keeps whole operands, so that none needs another's. PoCL is slow to inline loops.
_FUNCTIONS = """
#define APART __attribute__((noinline, optnone))
#define EACH(rows, columns) for (int i = 0; i < rows; i++) for (int j = 0; j < columns; j++)
#define IN_rows (i * pitch + j)
#define IN_columns (j * pitch + i)
#define LOAD(order) \\
  APART void float16_##order(float *to, int rows, int columns, __local uint *from, int words) { \\
    const int pitch = 2 * words; \\
    EACH(rows, columns) to[i * columns + j] = vload_half(IN_##order, (__local half *)from); \\
  } \\
  APART void float32_##order(float *to, int rows, int columns, __local float *from, int pitch) { \\
    EACH(rows, columns) to[i * columns + j] = from[IN_##order]; \\
  }
LOAD(rows) LOAD(columns)
APART void multiply(float *sums, float *a, float *b, int rows, int columns, int depth, int pitch) {
  EACH(rows, columns) for (int k = 0; k < depth; k++)
    sums[i * columns + j] += a[i * depth + k] * b[k * pitch + j];
}
APART void store(float *sums, int rows, int columns, __local float *to, int pitch, int lane) {
  if (lane == 0) EACH(rows, columns) to[IN_rows] = sums[i * columns + j];
}
"""


def _with_loads(plain, fragments, templates):
    for operand, rows, columns in (("a", "{rows}", "{depth}"), ("b", "{depth}", "{columns}")):
        templates[f"matrix_load_{operand}"] = (
            f"float {{name}}[{rows} * {columns}];"
            f" {{dtype}}_{{order}}({{name}}, {rows}, {columns}, {{memory}} + ({{0}}), {{1}});"
        )
    helpers = {"matrix_multiply": _FUNCTIONS}
    return plain.extended("emulated", templates=templates, helpers=helpers, fragments=[fragments])


def opaque(plain, fragments=None):
    """Fragments that can only be loaded, multiplied and stored, as Vulkan's."""
    fragments = fragments or kp.Fragments("float16", 8, 16, 8, threads=8)
    templates = {
        "matrix_zeros": "float {name}[{rows} * {columns}] = {{0}};",
        "matrix_multiply": "multiply({0}, {1}, {2}, {rows}, {columns}, {depth}, {columns});",
        "matrix_store": "store({0}, {rows}, {columns}, {memory} + ({1}), {2},"
        f" thread % {fragments.threads});",
    }
    return _with_loads(plain, fragments, templates)


def vectors(plain):
    """Opaque float32 fragments of one thread, as a processor's vector registers are."""
    return opaque(plain, kp.Fragments("float32", 4, 8, 4, threads=1))


def probed(plain):
    """NVIDIA's fragments as Vulkan has them: no layout told, no copies, and little room.

    A first operand has its words in another order than the sums.
    """
    templates = {
        "matrix_a": "uint4 {name} = (uint4)({0}, {2}, {1}, {3});",
        "matrix_fetch": "uint4 {name} = {1} ? *(__global const uint4 *)({memory} + ({0})) : 0;",
        "matrix_put": "*(__local uint4 *)({memory} + ({0})) = {1};",
        "matrix_copy": None,
    }
    fragments = [kp.Fragments("float16", 16, 16, 16, threads=32)]
    return nvidia(plain, templates=templates, fragments=fragments)


def upright(plain, lanes=(), elements=()):
    """A layout like AMD's: each of 16 threads has every other sum of a column of 8 by 8."""
    templates = {
        "matrix_zeros": "float {name}[4] = {{0}};",
        "matrix_sums": "float {name}[4] = {{{operands}}};",
        "matrix_element": "{0}[{1}]",
        "matrix_multiply": "for (int i = 0; i < 4; i++)"
        " multiply({0} + i, {1} + 16 * i + (thread & 8), {2} + thread % 8, 1, 1, 8, 8);",
    }
    return _with_loads(plain, kp.Fragments("float16", 8, 8, 8, 16, lanes, elements), templates)
