"""GGUF's formats against the `gguf` package, and their products as a model uses them."""

import tracemalloc

import numpy as np
import pytest

import kernelry as kr
import kernelry_fused as kf
import kernelry_portable as kp
from kernelry_conformance.agenda import Agenda
from kernelry_conformance.comparison import compare
from kernelry_conformance.settings import Settings
from kernelry_fused.conformance import linear as references
from kernelry_fused.portable import linear_tiles
from kernelry_fused.portable.linear_tiles import Tiling

gguf = pytest.importorskip("gguf")

# The root mean square of the errors that llama.cpp's quantiser leaves in unit normal weights.
ERRORS = {"Q8_0": 0.0054, "Q4_0": 0.086, "Q5_0": 0.043, "Q4_K": 0.072, "Q5_K": 0.036, "Q6_K": 0.018}
each_format = pytest.mark.parametrize("format", ERRORS)


def decoded(data, format):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format])


def packed(weights, format):
    data = kf.quantize(weights, format)
    return kf.QuantizedMatrix.from_bytes(data, format), decoded(data, format).astype(float)


@each_format
def test_any_bytes_decode_as_gguf_says_and_come_back(format):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    data = np.random.default_rng(0).integers(256, size=(5, 3 * size), dtype=np.uint8)
    matrix = kf.QuantizedMatrix.from_bytes(data, format)
    assert matrix.shape == (5, 3 * block)
    np.testing.assert_array_equal(matrix.to_bytes(), data)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(matrix.dequantize().numpy(), decoded(data, format), rtol=1e-6)


@each_format
def test_quantising_loses_no_more_than_llama_cpp(format, normal):
    weights = normal(300, 512)
    assert (packed(weights, format)[1] - weights).std() < 1.02 * ERRORS[format]


@each_format
def test_quantising_keeps_zeros_constants_and_lone_peaks(format):
    weights = np.zeros((5, 256), np.float32)
    weights[1], weights[2], weights[3, 7], weights[4] = 3, -3, 50, 1e-40
    np.testing.assert_allclose(packed(weights, format)[1], weights, rtol=0.01, atol=1e-30)


@pytest.mark.parametrize(
    ("weights", "format", "message"),
    [
        (np.ones((2, 576)), "Q4_K", "multiple of 256 weights, not 576"),
        (np.ones((2, 256)), "Q2_K", "one of Q8_0.* not 'Q2_K'"),
        (np.ones(32), "Q8_0", "must be a matrix"),
        (np.full((1, 32), np.nan), "Q8_0", "must be finite"),
        (np.full((1, 32), 1e9), "Q4_0", "too large"),
    ],
)
def test_what_cannot_be_quantised_is_refused(weights, format, message):
    with pytest.raises(kr.InvalidArgumentError, match=message):
        kf.quantize(weights, format)


def test_bytes_that_are_not_whole_blocks_are_refused():
    with pytest.raises(kr.InvalidArgumentError, match="whole blocks of 34 bytes"):
        kf.QuantizedMatrix.from_bytes(np.zeros((2, 35), np.uint8), "Q8_0")


def test_matrices_of_one_format_join(normal):
    (a, first), (b, second) = (packed(normal(rows, 96), "Q5_0") for rows in (2, 3))
    joined = kf.QuantizedMatrix.join([a, b]).dequantize()
    np.testing.assert_array_equal(joined.numpy(), np.vstack([first, second]))
    with pytest.raises(kr.InvalidArgumentError, match="one format and width"):
        kf.QuantizedMatrix.join([a, packed(normal(2, 96), "Q4_0")[0]])


def test_cpu_never_decodes_a_whole_matrix():
    with kr.use_backend("cpu"):
        matrix = kf.QuantizedMatrix.from_bytes(np.zeros((4096, 8 * 144), np.uint8), "Q4_K")
        both_ways = kr.grad(lambda x: kr.sum(kf.linear(x, matrix) ** 2))
        both_ways(kr.ones(2048))
        tracemalloc.start()
        both_ways(kr.ones(2048))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4096 * 2048


@pytest.mark.parametrize("format", ["Q4_K", pytest.param("float16", marks=pytest.mark.exhaustive)])
def test_a_normed_and_gated_layer_is_two_launches_under_jit(format, normal, backend):
    def stored(weights):
        if format == "float16":
            return kr.asarray(weights, dtype=format), weights.astype(format)
        return packed(weights, format)

    x, norm = normal(1, 256), normal(256)
    (gate_up, first), (down, second) = (stored(normal(rows, 256) / 16) for rows in (512, 256))

    def layer(x, norm):
        y = kf.linear(kf.rms_norm(x, norm), gate_up, rounding="float32")
        return x + kf.linear(kf.gated(y[:, :256], y[:, 256:]), down, rounding="float32")

    gate, up = np.split(x / np.sqrt((x * x).mean() + 1e-5) * norm @ first.T, 2, axis=1)
    expected = x + gate / (1 + np.exp(-gate)) * up @ second.T
    jitted, inputs = kr.jit(layer), (kr.asarray(x), kr.asarray(norm))
    np.testing.assert_allclose(jitted(*inputs).numpy(), expected, atol=2e-5)
    if backend not in ("cpu", "webgl"):
        assert len(kr.profile(jitted, *inputs).kernels) == 2


def in_halves(x):
    return x.astype(np.float16).astype(float)


def test_a_long_product_has_no_error_but_that_of_rounding_its_operands(normal, backend):
    (matrix, weights), x = packed(normal(70, 2304) / 32, "Q6_K"), normal(270, 2304)
    result = kf.linear(kr.asarray(x), matrix, rounding="float16").numpy()
    allowed = x @ weights.T, in_halves(x) @ in_halves(weights).T
    assert min(np.abs(result - y).max() for y in allowed) < 2e-4


@pytest.mark.parametrize("seed", range(2))
def test_the_kit_passes_a_device_that_rounds_as_it_may(seed):
    planned = Agenda(Settings(kernels=["Linear"], seed=seed)).kernels["Linear"]
    cases = [each.make() for each in planned if not each.derived]
    rounded = [case for case in cases if case.attrs.get("rounding") == "float16"]
    assert rounded
    for case in rounded:
        (x, words), attrs = case.inputs.leaves().values(), case.attrs
        weights = references.linear(np.eye(attrs["width"]), words, **attrs)
        result = (in_halves(x) @ in_halves(weights)).astype(np.float32)
        halved = {"float32": np.divide(case.tolerances["float32"], 2)}
        compare(str(case), result, case.outputs[0], halved)


def test_halves_in_another_order_are_not_taken_for_a_gate(normal):
    matrix, weights = packed(normal(8, 32), "Q8_0")

    def swapped(x):
        y = kf.linear(x, matrix, rounding="float32")
        return kf.gated(y[4:], y[:4], activation="relu")

    y = weights.sum(1)
    result = kr.jit(swapped)(kr.ones(32)).numpy()
    np.testing.assert_allclose(result, y[4:].clip(0) * y[:4], atol=1e-4)


@pytest.mark.parametrize(
    "tiling", [Tiling(16, 64, 128, splits=2, ways=2), Tiling(32, 32, 32, decodes_first=True)]
)
def test_the_tilings_of_real_devices_are_right(tiling, normal, monkeypatch):
    monkeypatch.setattr(linear_tiles, "choose_tiling", lambda *_: tiling)
    (matrix, weights), x = packed(normal(70, 224), "Q5_0"), normal(19, 224)
    attrs = {"format": "Q5_0", "width": 224}
    result = kp.evaluate("kernelry.Linear", [x, matrix.words.numpy()], attrs)
    np.testing.assert_allclose(result, x @ weights.T, atol=1e-4)
