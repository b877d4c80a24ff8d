"""Tile kernels give NumPy's results: on whole tiles, in registers, and from matrix instructions."""

import dataclasses
import functools
import math
import operator
import runpy
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.planning import proven

DIALECTS = runpy.run_path(str(Path(__file__).with_name("matrix_dialects.py")))


def on(*places):
    """Run a test on backends, under the sanitiser, or with one of `matrix_dialects`."""
    return pytest.mark.parametrize("tiles", places, indirect=True)


@pytest.fixture
def with_dialect(need_backend):
    """A function that names an opencl backend whose dialect has been changed."""
    names = []

    def start(name, change):
        factory = kr.find_backend_factory(need_backend("opencl"))
        kr.register_backend(name, lambda: factory(), priority=-1, inherits=["opencl"])
        names.append(name)
        kr.find_backend(name).dialect = change(kr.find_backend(name).dialect)
        return name

    yield start
    for name in names:
        kr.remove_backend(name)


@pytest.fixture
def tiles(request, launch, checked, need_backend, with_dialect):
    """`tiles(body, metas, *arrays, groups=, **keywords)` gives a body's outputs."""
    place = request.param
    target = checked if place == "sanitised" else None

    def run(body, metas, *arrays, **keywords):
        def planner(plan, *given):
            outputs = [kr.Meta(shape, np.dtype(dtype)) for shape, dtype in metas]
            results = plan.tiles(body, outputs, *given, **keywords)
            ops = {node.op for node in plan.launches[0].program.body.walk()}
            assert ("matrix_multiply" in ops) == (place in DIALECTS)
            return results

        return launch(planner, metas, *arrays, target=target)

    if place in DIALECTS:
        with_dialect(place, DIALECTS[place])
    with kr.use_backend(need_backend("cpu" if target else place)):
        yield run


def whole_numbers(*shapes, dtype=np.float32):
    """Arrays whose products and sums every float holds exactly."""
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def layer(group, x, w, bias, y, *, tile, flips=(False, False)):
    rows = group.ids[0] * tile[0] + kp.rows(tile[0])
    columns = group.ids[1] * tile[1] + kp.columns(tile[1])
    total = kp.var(0, x.value_dtype)
    for k in kp.range(0, x.shape[not flips[0]], tile[2]):
        at = (rows, k + kp.columns(tile[2])), (k + kp.rows(tile[2]), columns)
        a, b = (
            m.get(each[::-1] if flip else each)
            for m, each, flip in zip((x, w), at, flips, strict=True)
        )
        total += kp.dot(a, b, x.dtype)
    y.put((rows, columns), kp.maximum(total + bias.get(columns), 0))


def check_layer(tiles, dtype, sizes, tile, flips=(False, False), **keywords):
    rows, inner, columns = sizes
    x, w, bias = whole_numbers((rows, inner), (inner, columns), columns, dtype=dtype)
    stored = [each.T.copy() if flip else each for each, flip in zip((x, w), flips, strict=True)]
    groups = kp.ceil_div(rows, tile[0]), kp.ceil_div(columns, tile[1])
    metas = [((rows, columns), dtype)]
    (y,) = tiles(layer, metas, *stored, bias, groups=groups, tile=tile, flips=flips, **keywords)
    exact = np.maximum(x.astype(float) @ w.astype(float) + bias.astype(float), 0)
    np.testing.assert_array_equal(y.astype(float), exact.astype(dtype).astype(float))


@on("cpu", "sanitised")
@pytest.mark.parametrize(
    ("dtype", "sizes", "tile", "flips"),
    [
        (np.float32, (37, 45, 50), (32, 32, 8), (False, False)),
        (np.float16, (40, 72, 48), (32, 16, 16), (True, True)),
        (np.int32, (7, 10, 11), (3, 5, 6), (False, True)),
    ],
)
def test_a_product_with_a_tail_takes_ragged_edges_and_transposes(tiles, dtype, sizes, tile, flips):
    check_layer(tiles, dtype, sizes, tile, flips)


def attention(group, q, k, v, out, *, tile):
    size, rows = kp.static(q.shape[1]), group.id * tile + kp.rows(tile)
    queries = q.get((rows, kp.columns(size)))
    peak, weight, total = kp.var(-math.inf), kp.var(0.0), kp.var(0.0)
    for first in kp.range(0, kp.minimum(k.shape[0], (group.id + 1) * tile), tile):
        keys = k.get((first + kp.rows(tile), kp.columns(size)))
        scores = kp.dot(queries, kp.transpose(keys), q.dtype) / math.sqrt(size)
        scores = kp.where(first + kp.columns(tile) <= rows, scores, -math.inf)
        top = kp.maximum(peak, kp.reduce(scores, kp.fast_maximum, 1))
        shares, decay = kp.exp(scores - top), kp.exp(peak - top)
        values = v.get((first + kp.rows(tile), kp.columns(size)))
        total.set(total * decay + kp.dot(shares, values, v.dtype))
        weight.set(weight * decay + kp.reduce(shares, operator.add, 1))
        peak.set(top)
    out.put((rows, kp.columns(size)), total / weight)


def check_attention(tiles, dtype, length, size, tile, tolerance):
    q, k, v = np.random.default_rng(0).standard_normal((3, length, size)).astype(dtype)
    metas, groups = [(q.shape, np.float32)], kp.ceil_div(length, tile)
    (out,) = tiles(attention, metas, q, k, v, groups=groups, tile=tile)
    shares = np.tril(np.exp(q.astype(float) @ k.astype(float).T / math.sqrt(size)))
    exact = shares / shares.sum(1, keepdims=True) @ v.astype(float)
    np.testing.assert_allclose(out, exact, atol=tolerance)


@on("cpu", "sanitised", "opencl", "webgpu")
def test_attention_carries_tiles_through_a_loop_and_multiplies_by_a_computed_one(tiles):
    check_attention(tiles, np.float32, 41, 8, 16, 2e-6)


def gram(group, x, y, sums, turned):
    """Uses a product as either operand, transposed, and reduced down its columns."""
    rows, columns = kp.rows(x.shape[0]), kp.columns(x.shape[0])
    tile = x[rows, kp.columns(x.shape[1])]
    square = kp.dot(tile, kp.transpose(tile), x.dtype) + (rows < columns).astype(float)
    y[rows, columns] = kp.dot(kp.transpose(square), square, x.dtype)
    sums[columns] = kp.reduce(square, operator.add, 0) + kp.reduce(
        kp.reduce(square, kp.maximum, 0), kp.maximum, 1
    )
    turned[rows, columns] = kp.transpose(square) - 2 * square


def check_gram(tiles, dtype, size):
    (x,) = whole_numbers((size, 16), dtype=dtype)
    metas = [(shape, np.float32) for shape in ((size, size), (size,), (size, size))]
    y, sums, turned = tiles(gram, metas, x, groups=1)
    square = x.astype(float) @ x.astype(float).T + np.triu(np.ones(size), 1)
    np.testing.assert_array_equal(y, square.T @ square)
    np.testing.assert_array_equal(sums, square.sum(0) + square.max())
    np.testing.assert_array_equal(turned, square.T - 2 * square)


@on("cpu", "sanitised")
def test_a_computed_tile_can_be_transposed_reduced_and_multiplied_again(tiles):
    check_gram(tiles, np.float32, 12)


@on("cpu", "sanitised", "webgpu")
def test_an_operand_can_be_decoded_on_the_way(tiles):
    levels = np.linspace(-4, 3.5, 16, dtype=np.float32)

    def body(group, x, codes, y):
        total = kp.var(0.0)
        for k in kp.range(0, x.shape[1], 16):
            inner = k + kp.rows(16)
            code = codes.get((kp.columns(8), inner // 8)) >> inner % 8 * 4 & 15
            total += kp.dot(
                x.get((kp.rows(4), k + kp.columns(16))), kp.table(levels)[code], x.dtype
            )
        y[kp.rows(4), kp.columns(8)] = total

    (x,) = whole_numbers((4, 40))
    codes = np.random.default_rng(0).integers(-(2**31), 2**31, (8, 5), np.int32)
    weights = levels[(codes[:, :, None] >> np.arange(0, 32, 4) & 15).reshape(8, 40)]
    (y,) = tiles(body, [((4, 8), np.float32)], x, codes, groups=1)
    np.testing.assert_array_equal(y, x @ weights.T)


@on("cpu", "sanitised", "opengl")
def test_branches_and_loops_on_tiles_act_on_each_element(tiles):
    def body(group, x, y):
        rows, columns = kp.rows(4), kp.columns(8)
        result = kp.var(-1.0)
        with kp.when(columns < x.shape[1]):
            result.set(kp.fmod(x[rows, columns] * 1000, 7.0))
        with kp.otherwise():
            for step in kp.range(rows):
                result += step.astype(float) + (2**rows).astype(float)
        y[rows, columns] = result

    (x,) = whole_numbers((4, 5))
    (y,) = tiles(body, [((4, 8), np.float32)], x, groups=1)
    np.testing.assert_array_equal(y[:, :5], np.fmod(x * 1000, 7))
    np.testing.assert_array_equal(y[:, 5:].T, [[-1, 1, 8, 26]] * 3)


@on("cpu", "sanitised")
def test_a_tile_keeps_its_shape_where_its_elements_are_known_to_be_equal(tiles):
    def body(group, x, y):
        columns = kp.columns(8)
        alike = [columns * 0 + 1, columns < 8, columns // 8 + 1, x.get(columns + 100, 1)]
        for row, tile in enumerate(alike):
            y[row] = kp.reduce(tile.astype(kp.int32), operator.add, 1)

    (y,) = tiles(body, [((4,), np.int32)], np.zeros(3, np.int32), groups=1, specialize=True)
    assert y.tolist() == [8] * 4


def test_tiles_update_an_array_in_place_and_atomically(launch, checked, backend):
    def shift(group, y):
        y[kp.rows(8), kp.columns(8)] = y[kp.columns(8), kp.rows(8)] + 1

    def add(group, y):
        y.atomic_add(kp.rows(8) * 8 + kp.columns(4) % 2, kp.rows(8))

    def planner(plan, x):
        return plan.tiles(add, plan.tiles(shift, plan.copy(x), groups=1), groups=3)

    (x,) = whole_numbers((8, 8), dtype=np.int32)
    if backend == "webgl":
        with pytest.raises(kr.Declined, match="workgroups"):
            launch(planner, [((8, 8), np.int32)], x)
        return
    (y,) = launch(planner, [((8, 8), np.int32)], x, target=checked if backend == "cpu" else None)
    np.testing.assert_array_equal(y, x.T + 1 + 6 * np.outer(range(8), np.arange(8) < 2))


@on("sanitised")
@pytest.mark.parametrize("shared_bytes", [12000, 9000, 4096])
def test_tiles_are_staged_in_less_shared_memory_where_there_is_less(tiles, checked, shared_bytes):
    vars(checked)["limits"] = dataclasses.replace(checked.limits, shared_bytes=shared_bytes)
    check_layer(tiles, np.float32, (40, 70, 33), (32, 32, 32))
    check_attention(tiles, np.float32, 41, 32, 32, 2e-6)


def test_sizes_that_only_count_tiles_or_trips_share_a_program():
    dialect = DIALECTS["opaque"](kp.dialects()["opencl"])
    shapes = [[(rows, inner), (inner, 256)] for rows, inner in [(512, 128), (320, 256)]]
    metas = ([kr.Meta(shape, kr.float16) for shape in pair] for pair in shapes)
    (source,) = {kp.source("BatchMatMul", pair, dialect=dialect) for pair in metas}
    assert "multiply(" in source


def past_the_end(group, x, y):
    y[kp.columns(8)] = x[kp.columns(8) + 1]


def late_growth(group, x, y):
    total = kp.var(0.0)
    for _ in kp.range(2):
        total.set(kp.reduce(total, operator.add, 1) + x[kp.columns(8)])
    y[kp.columns(8)] = total


def stray_in_combine(group, x, y):
    first = x[0]
    y[0] = kp.reduce(x[kp.columns(8)], lambda a, b: a + b + first, 1)


@on("sanitised")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (past_the_end, "8 is out of range"),
        (late_growth, "becomes a larger tile"),
        (stray_in_combine, "no traced value but its arguments"),
        (lambda group, x, y: kp.columns(8) + kp.columns(4), "do not broadcast"),
        (lambda group, x, y: kp.dot(x[kp.rows(8)], x[kp.rows(8)], x.dtype), "cannot multiply"),
        (lambda group, x, y: y.put(kp.rows(8), x[kp.columns(8)]), "cannot store a tile"),
        (lambda group, x, y: y.put(kp.rows(8) % 4, x[kp.rows(8)]), "race"),
        (lambda group, x, y: kp.check(kp.columns(8) != 5, "oh"), "row 0, column 5: oh"),
        (lambda group, x, y: kp.rows(0), "from 1 to"),
        (lambda group, x, y: group.thread, "no thread"),
        (lambda group, x, y: kp.barrier(), "needs a kp.group_kernel"),
    ],
)
def test_a_mistake_is_reported_at_the_authors_line(tiles, body, message):
    with pytest.raises(kp.KernelSourceError, match=rf"test_tiles.py:\d+: .*{message}"):
        tiles(body, [((8,), np.float32)], np.arange(8, dtype=np.float32), groups=1)


@on("nvidia")
def test_a_tile_kernel_takes_tails_and_inlined_inputs_under_jit(own_kernels, tiles):
    @kr.spec
    def Dense(x: kr.Meta, w: kr.Meta, bias: kr.Meta) -> kr.Meta:
        return kr.Meta((x.shape[0], w.shape[1]), x.dtype)

    @kp.tile_kernel(Dense, groups=lambda call: [kp.ceil_div(n, 16) for n in call.output.shape])
    def tiled(group, x, w, bias, y):
        layer(group, x, w, bias, y, tile=(16, 16, 16))

    x, w, bias, residual = whole_numbers((20, 40), (40, 24), 24, (20, 24), dtype=np.float16)
    function = kr.jit(lambda x, w, b, r: kr.run_kernel(Dense, [-x, w, b]) * 2 + r)
    profile = kr.profile(lambda: function(x, w, bias, residual))
    assert len(profile.kernels) == 1, profile
    expected = np.maximum(bias - x @ w, 0) * 2 + residual
    np.testing.assert_array_equal(profile.result.numpy(), expected)


@on("cpu", "webgpu")
def test_int64_indices_gather_the_rows_of_a_tile(tiles):
    def body(group, x, picks, y):
        y[kp.rows(4), kp.columns(8)] = x[picks[kp.rows(4)].astype(kp.int32), kp.columns(8)]

    (x,), picks = whole_numbers((5, 8)), np.array([4, 0, 4, 2])
    (y,) = tiles(body, [((4, 8), np.float32)], x, picks, groups=1)
    np.testing.assert_array_equal(y, x[picks])


@on("cpu", "sanitised")
def test_groups_may_leave_a_loop_at_different_trips(tiles, capsys):
    def body(group, x, y):
        total = kp.var(kp.full((4, 4), 1.0))
        for trip in kp.range(5):
            kp.break_if(trip > group.id)
            total.set(kp.dot(total, x[kp.rows(4), kp.columns(4)], x.dtype))
        kp.print(total, where=(kp.rows(4) == 1) & (kp.columns(4) == 2) & (group.id == 0))
        y[group.id, kp.rows(4), kp.columns(4)] = total

    (x,) = whole_numbers((4, 4))
    (y,) = tiles(body, [((3, 4, 4), np.float32)], x, groups=3)
    np.testing.assert_array_equal(
        y, [np.ones((4, 4)) @ np.linalg.matrix_power(x, n) for n in (1, 2, 3)]
    )
    assert capsys.readouterr().out.endswith(f"group 0, row 1, column 2: {x[:, 2].sum()}\n")


@on("nvidia")
def test_matrix_instructions_take_a_product_with_ragged_edges(tiles):
    check_layer(tiles, np.float16, (45, 168, 40), (32, 32, 32))


@on("opaque")
def test_sums_stay_in_opaque_fragments_through_a_loop(tiles):
    check_layer(tiles, np.float16, (21, 40, 40), (16, 32, 8), (False, True))


@on("nvidia")
def test_matrix_instructions_take_bfloat16_in_lines_that_are_not_aligned(tiles):
    check_layer(tiles, kr.bfloat16, (21, 35, 19), (16, 16, 16), (True, True))


@on("nvidia", "vectors")
def test_matrix_instructions_take_float32_where_the_dialect_offers_that(tiles):
    check_layer(tiles, np.float32, (20, 28, 24), (16, 16, 8))


@on("nvidia", "opaque")
def test_matrix_instructions_take_attention(tiles):
    check_attention(tiles, np.float16, 41, 16, 16, 1e-3)


@on("hopper")
def test_wide_instructions_read_lines_of_32_64_and_128_bytes_along_either_axis(tiles):
    check_layer(tiles, np.float16, (70, 72, 40), (64, 48, 32))
    check_attention(tiles, np.float16, 100, 32, 64, 1e-3)


@on("probed")
def test_a_probe_finds_the_layout_and_queries_stay_in_registers_where_room_is_short(tiles):
    backend = kr.find_backend(kr.get_backend())
    assert proven.target_of(backend).proven(backend.dialect.fragments[0]) == kp.Fragments(
        *("float16", 16, 16, 16, 32),
        lanes=((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)),
        elements=((0, 1), (8, 0), (0, 8)),
        operand_elements=((0, 1), (0, 8), (8, 0)),
    )
    # One stage of keys and values fits, and nothing else.
    backend.limits = backend.limits.held_to(shared_bytes=1600)
    check_attention(tiles, np.float16, 41, 16, 16, 1e-3)


def overlapping(group, x, y):
    """First needs a product inside a branch, and gives a variable one in a loop that may end."""
    rows, columns = kp.rows(64), kp.columns(16)
    tile, square = x[rows, columns], x[kp.rows(16), columns]
    first, total = kp.dot(tile, square, x.dtype), kp.var(kp.full((64, 16), 0.0))
    with kp.when(group.id == 1):
        total.set(-first)
    second = kp.dot(first, kp.transpose(square), x.dtype)
    for trip in kp.range(3):
        total += kp.dot(tile, square, x.dtype)
        kp.break_if(trip == group.id)
    y[group.id, rows, columns] = total + second


@on("hopper")
def test_wide_instructions_are_awaited_across_branches_and_loops(tiles):
    (x,) = whole_numbers((64, 16), dtype=np.float16)
    (y,) = tiles(overlapping, [((2, 64, 16), np.float32)], x, groups=2)
    first = x.astype(float) @ x[:16]
    np.testing.assert_array_equal(y, [first + first @ x[:16].T] * 2)


@on("upright")
def test_matrix_instructions_take_computed_tiles_on_either_side(tiles):
    check_gram(tiles, np.float16, 16)


@pytest.mark.parametrize("is_right", [True, False])
def test_the_product_uses_fragments_only_if_they_pass_their_check(with_dialect, is_right):
    lanes, elements = ((0, 1), (0, 4), (0, 2), (1, 0)), ((2, 0), (4, 0))
    wrong = functools.partial(DIALECTS["upright"], lanes=lanes, elements=elements)
    name = with_dialect(*(("nvidia", DIALECTS["nvidia"]) if is_right else ("mistaken", wrong)))
    a, b = whole_numbers((2, 1, 21, 30), (3, 19, 30), dtype=np.float16)
    with kr.use_backend(name), kr.fallback("error"):
        explanation = kr.explain("BatchMatMul", [a, b], {"transpose_b": True})
        assert ("reaches the matrix instructions" in str(explanation)) == is_right
        if is_right:
            result = kr.run_kernel("BatchMatMul", [a, b], {"transpose_b": True})
            np.testing.assert_array_equal(result.numpy(), a @ b.mT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "int8"}, "the dtype of fragments"),
        ({"rows": 24}, "powers of two"),
        ({"widest": 64}, "wide fragments have a known layout"),
        ({"depth": 4}, "at least 16 bytes"),
        ({"lanes": ((0, 2),) * 5, "elements": ((0, 1), (8, 0), (0, 8))}, "each sum once"),
    ],
)
def test_fragments_that_cannot_work_are_refused(changes, message):
    with pytest.raises(kr.InvalidArgumentError, match=message):
        dataclasses.replace(kp.Fragments("float16", 16, 16, 16, 32), **changes)
