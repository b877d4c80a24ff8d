"""Branches, loops, functions, sequences and optionals, against answers worked out in NumPy."""

import threading

import numpy as np
import onnx
import pytest

import kernelry as kr
import kernelry_graph as kg
from kernelry_onnx import backend as standard

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 8


def model(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]>'
    return standard.prepare(onnx.parser.parse_model(header + text)).model


def values(loaded, **feeds):
    return list(loaded.run(feeds).values())


COUNTING = """
g (int64 count, float[2] x) => (float[2] y, float[n, 2] rows) {
    y, rows = Loop(count, "", x) <body = b (int64 i, bool go, float[2] sum) => (bool go, float[2] more, float[2] sum) {
        step = Cast<to = 1>(i)
        more = Add(sum, step)
    }>
}"""  # noqa: E501

WHILE_BELOW = """
g (float x, float most) => (float y, float z) {
    go = Less(x, most)
    y = Loop("", go, x) <body = b (int64 i, bool on, float old) => (bool again, float new) {
        one = Constant<value_float = 1.0>()
        new = Add(old, one)
        again = Less(new, most)
    }>
    z = Mul(y, most)
}"""


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_loop_carries_values_and_stacks_its_rows(backend, count):
    sums = np.cumsum([0, *range(count)])[:, None] + np.float32([1, 2])
    y, rows = values(model(COUNTING), count=count, x=[1, 2])
    np.testing.assert_array_equal(y, sums[-1], strict=False)
    assert rows.shape == (count, 2) and rows.tolist() == sums[:-1].tolist()


def test_a_loop_with_a_count_may_be_longer_than_one_without(monkeypatch):
    monkeypatch.setattr("kernelry_graph.limits.MAX_LOOP_PASSES", 100)
    with kr.use_backend("cpu"):
        y, rows = values(model(COUNTING), count=2100, x=[0, 1])
    assert y[0] == sum(range(2100)) and rows[:, 0].tolist() == np.cumsum([0, *range(2099)]).tolist()


def test_a_loop_ends_when_its_computed_condition_does(backend):
    loaded = model(WHILE_BELOW)
    for x, most, y in [(0, 7, 7), (0.5, 3, 3.5), (9, 2, 9), (0, 7, 7), (1, 7, 7)]:
        assert values(loaded, x=x, most=most) == [y, y * most]


def test_an_endless_loop_is_stopped_by_name(monkeypatch):
    monkeypatch.setattr("kernelry_graph.limits.MAX_LOOP_PASSES", 100)
    with kr.use_backend("cpu"), pytest.raises(kr.LimitError, match=r"loop 'y'.*endless"):
        values(model(WHILE_BELOW), x=0, most=np.inf)


def test_loops_and_branches_nest_and_see_the_values_around_them(backend):
    loaded = model("""
    g (float x, int64 count) => (float y) {
        y = Loop(count, "", x) <body = outer (int64 i, bool go, float a) => (bool go, float b) {
            b = Loop(i, "", a) <body = inner (int64 j, bool on, float c) => (bool on, float d) {
                ten = Constant<value_float = 10.0>()
                small = Less(c, ten)
                d = If(small) <
                    then_branch = t () => (float e) { e = Mul(c, x) },
                    else_branch = f () => (float e) { e = Sub(c, x) }
                >
            }>
        }>
    }""")
    expected = 3
    for _ in range(sum(range(4))):
        expected = expected * 3 if expected < 10 else expected - 3
    assert values(loaded, x=3, count=4) == [expected]


SCAN = """
g (float[a, b] first, float[a, n, b] x) => (float[a, b] last, float[a, b, n] sums) {
    last, sums = Scan(first, x) <
        num_scan_inputs = 1, scan_input_axes = [-2], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = b (old, row) => (new, new) { new = Add(old, row) }
    >
}"""


@pytest.mark.parametrize("length", [3, 0])
def test_a_scan_follows_its_axes_and_directions(backend, length):
    x = X[:, :length]
    last, sums = values(model(SCAN), first=np.ones((2, 4)), x=x)
    np.testing.assert_array_equal(last, 1 + x.sum(axis=1), strict=True)
    expected = 1 + x[:, ::-1].cumsum(axis=1)[:, ::-1].transpose(0, 2, 1)
    np.testing.assert_array_equal(sums, expected, strict=True)


def test_the_scan_of_opset_8_stops_each_row_of_a_batch_at_its_length():
    text = """
    g (int64[2] lengths, float[2, 4] first, float[2, 3, 4] x) => (last, sums) {
        last, sums = Scan(lengths, first, x) <
            num_scan_inputs = 1, directions = [1],
            body = b (old, row) => (new, new) { new = Add(old, row) }
        >
    }"""
    last, sums = values(model(text, opset=8), lengths=[3, 2], first=np.zeros((2, 4)), x=X)
    assert last.tolist() == [X[0].sum(0).tolist(), X[1, :2].sum(0).tolist()]
    assert sums[1].tolist() == [X[1, 1].tolist(), X[1, :2].sum(0).tolist(), [0] * 4]


def test_functions_get_attributes_defaults_and_inputs_that_are_left_out():
    header = '<domain: "mine", opset_import: ["": 21, "mine": 1]>'
    loaded = model(f"""
    g (float[3] x, float top) => (a, b) {{
        a = mine.Outer<slope = 0.5>(x)
        b = mine.Outer(x, top)
    }}
    {header} Outer <slope> (x, top) => (y) {{ y = mine.Inner<alpha: float = @slope>(x, top) }}
    {header} Inner <alpha: float = 0.25> (x, top) => (y) {{
        leaky = LeakyRelu<alpha: float = @alpha>(x)
        y = Clip(leaky, "", top)
    }}""")
    a, b = values(loaded, x=[-4, 1, 9], top=2)
    assert (a.tolist(), b.tolist()) == ([-2, 1, 9], [-1, 1, 2])


def test_functions_that_call_themselves_or_multiply_without_measure_are_refused():
    header, graph = '<domain: "mine", opset_import: ["mine": 1]>', "g (x) => (y) { y = mine.F0(x) }"
    with pytest.raises(kg.ModelFileError, match="'F0' is recursive"):
        model(f"{graph} {header} F0 (x) => (y) {{ y = mine.F0(x) }}")
    doubling = "{} F{} (x) => (y) {{ a = mine.F{next}(x) y = mine.F{next}(a) }}"
    with pytest.raises(kr.LimitError, match="once inlined"):
        model(graph + " ".join(doubling.format(header, i, next=i + 1) for i in range(40)))


def test_each_op_has_the_meaning_of_its_own_opset():
    text = "g (float[2, 3, 4] x) => (y) { y = Hardmax<axis = 1>(x) }"
    assert [values(model(text, opset), x=X)[0].sum() for opset in (11, 13)] == [2, 8]


def test_nodes_in_any_order_get_their_element_types():
    text = """
    g (float[2] x) => (z) {
        z = CastLike(x, y)
        y = Cast<to = 22>(x)
    }"""
    assert values(model(text), x=[3, -2])[0].dtype.name == "int4"


SEQUENCES = """
g (seq(float[n]) items, optional(float[n]) extra) => (seq(float[n]) more, optional(float[n]) same) {
    given = OptionalHasElement(extra)
    same = Identity(extra)
    all = If(given) <
        then_branch = t () => (s) { x = OptionalGetElement(extra) s = SequenceInsert(items, x) },
        else_branch = f () => (s) { s = Identity(items) }
    >
    more = SequenceMap(all) <body = b (x) => (y) { y = Add(x, x) }>
}"""


def test_sequences_are_lists_and_optionals_may_be_none(backend):
    loaded = model(SEQUENCES)
    assert (loaded.inputs, loaded.optional_inputs) == (["items"], ["extra"])
    more, same = values(loaded, items=[[1], [2, 3]], extra=[4])
    assert [each.tolist() for each in more] == [[2], [4, 6], [8]] and same.tolist() == [4]
    assert values(loaded, items=[]) == values(loaded, items=[], extra=None) == [[], None]
    more, same = values(loaded, items=[[1], [2, 3], [4]], extra=None)
    assert len(more) == 3 and same is None
    with pytest.raises(kg.GraphError, match="'items' must be a list of arrays"):
        values(loaded, items=X)


def test_sequences_stay_on_the_device(backend):
    loaded, items = model(SEQUENCES), [kr.asarray([1.0]), kr.asarray([2.0, 3.0])]
    for _ in range(3):
        items = loaded.run_on_device({"items": items})["more"]
    assert all(isinstance(each, kr.Tensor) for each in items)
    assert [each.tolist() for each in items] == [[8], [16, 24]]


def test_a_large_graph_gives_the_same_before_and_after_a_shape_is_recorded(backend, monkeypatch):
    monkeypatch.setattr("kernelry_graph.runtime.executor._MANY_STEPS", 1)
    loaded = model("""
    g (float[n] x) => (y) <float[1] w = {2}> {
        size = Shape(x)
        twos = Expand(w, size)
        places = NonZero(x)
        kept = Gather(x, places)
        total = ReduceSum<keepdims = 0>(kept)
        y = Mul(twos, total)
    }""")
    for x in [[1], [1, 0, 2], [0, 4, 4], [1, 0, 2], [1, 1, 1], [1, 0, 2]]:
        assert values(loaded, x=x)[0].tolist() == [2 * sum(x)] * len(x)


def test_no_caller_waits_for_a_compiler_at_another_length(need_backend, monkeypatch):
    monkeypatch.setattr("kernelry_graph.runtime.executor._MANY_STEPS", 1)
    loaded = model("g (float[1, n] x) => (y) { square = Mul(x, x)\n y = Softmax(square) }")

    def kernels(length):
        x = np.linspace(0, 1, length)[None]
        profile = kr.profile(loaded.run, {"x": x})
        np.testing.assert_allclose(profile.result["y"], np.exp(x * x) / np.exp(x * x).sum(), 1e-5)
        return {event.implementation for event in profile.kernels}

    with kr.use_backend(need_backend("vulkan")):
        kr.close_backend("vulkan")
        assert kernels(8) == {"compiled"}
        backend, compilers = kr.find_backend("vulkan"), set()
        build = backend.compile_shader
        monkeypatch.setattr(
            backend, "compile_shader", lambda x: compilers.add(threading.get_ident()) or build(x)
        )
        assert [*map(kernels, (5, 301, 301))] == [{"portable"}] * 3
        for thread in threading.enumerate():
            if thread.name == "kernelry recording":
                thread.join()
        assert kernels(301) == {"compiled"}
    assert compilers and threading.get_ident() not in compilers


def test_a_pool_takes_and_gives_sequences():
    with kr.use_backend("cpu"), kg.InferencePool(model(SEQUENCES), "workers", workers=1) as pool:
        results = pool.infer({"items": [[1], [2, 3]], "extra": None})
    assert [each.tolist() for each in results["more"]] == [[2], [4, 6]] and results["same"] is None


def test_one_node_runs_through_the_standard_interface():
    node = onnx.helper.make_node("Split", ["x"], ["a", "b"], split=[1, 2])
    results = standard.run_node(node, [np.int32([1, 2, 3])], "cpu", opset_version=11)
    assert (results[0].tolist(), results["b"].tolist()) == ([1], [2, 3])
    assert standard.supports_device("CPU") and not standard.supports_device("CUDA")
