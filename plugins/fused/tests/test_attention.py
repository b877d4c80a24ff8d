"""General attention against PyTorch's, and what it promises beyond that."""

import itertools
import tracemalloc

import numpy as np
import pytest

import kernelry as kr
import kernelry_fused as kf
from kernelry_fused.kernels.attention import AttentionFacts


@pytest.fixture
def sdpa(torch):
    return torch.nn.functional.scaled_dot_product_attention


@pytest.mark.long
def test_grouped_heads_with_a_window_and_a_learnt_bias(
    backend, matches_pytorch, normal, torch, sdpa
):
    behind = torch.arange(19)[:, None] + 7 - torch.arange(26)

    def theirs(q, k, v, bias):
        mask = bias.masked_fill((behind < 0) | (behind >= 11), -np.inf)
        return sdpa(q, k, v, mask, scale=0.4, enable_gqa=True)

    def ours(q, k, v, bias):
        return kf.attention(q, k, v, bias, scale=0.4, causal=True, offset=7, window=11)

    inputs = normal(2, 4, 19, 6), normal(2, 2, 26, 6), normal(2, 2, 26, 8), normal(4, 19, 26)
    matches_pytorch(ours, theirs, *inputs, jit=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 2e-2)])
def test_16_bit_scores_past_the_range_of_float16(
    backend, matches_pytorch, normal, sdpa, dtype, tolerance
):
    def ours(*inputs):
        return kf.attention(*inputs, scale=1e-5, causal=True, heads_first=False)

    def theirs(*inputs):
        inputs = (x.transpose(0, 1) for x in inputs)
        return sdpa(*inputs, scale=1e-5, is_causal=True).transpose(0, 1)

    inputs = 200 * normal(17, 2, 8), 200 * normal(20, 2, 8), normal(20, 2, 8)
    matches_pytorch(ours, theirs, *inputs, dtype=dtype, tolerance=tolerance)


def test_batch_axes_broadcast(matches_pytorch, normal, sdpa):
    with kr.use_backend("cpu"):
        inputs = normal(2, 1, 3, 4, 5), normal(2, 1, 6, 5), normal(1, 6, 5)
        matches_pytorch(kf.attention, sdpa, *inputs)


@pytest.mark.parametrize("hidden", [False, -np.inf])
def test_a_query_that_sees_nothing_gives_zeros_and_no_gradient(backend, normal, hidden):
    mask = np.full((17, 1), True if hidden is False else np.float32(0))
    mask[3] = hidden
    q, k, v = (kr.asarray(normal(17, 4)) for _ in range(3))
    y, pullback = kr.vjp(lambda *inputs: kf.attention(*inputs, kr.asarray(mask)), q, k, v)
    dq, dk, dv = (x.numpy() for x in pullback(kr.ones((17, 4))))
    assert not y.numpy()[3].any() and not dq[3].any() and np.isfinite(dk).all()
    np.testing.assert_allclose(dv.sum(axis=0), 16, rtol=1e-5)


@pytest.mark.parametrize("length", [2, 17])
def test_an_empty_row_can_be_nan_as_that_of_a_softmax_is(backend, normal, length):
    attrs = {"causal": True, "offset": -1, "empty_rows": np.nan}
    y = kr.run_kernel("Attention", [kr.asarray(normal(length, 4))] * 3, attrs)[0].numpy()
    assert np.isnan(y[0]).all() and np.isfinite(y[1:]).all()


@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_a_huge_mask_on_a_whole_row_weighs_its_keys_alike_both_ways(backend, normal, huge):
    q, k, v = (kr.asarray(normal(17, 4)) for _ in range(3))
    mask = kr.asarray(np.full((17, 1), huge, np.float32))
    y, pullback = kr.vjp(lambda v: kf.attention(q, k, v, mask), v)
    np.testing.assert_allclose(y.numpy(), np.tile(v.numpy().mean(axis=0), (17, 1)), atol=1e-6)
    np.testing.assert_allclose(pullback(kr.ones((17, 4)))[0].numpy(), 1, rtol=1e-5)


def test_one_recording_serves_every_position_of_a_16_bit_cache(backend, normal, torch, sdpa):
    q, k, v = normal(2, 4, 1, 8), *normal(2, 2, 2, 40, 8).astype(np.float16)
    step = kr.jit(lambda q, k, v, at: kf.attention(q, k, v, causal=True, offset=at))
    for positions in [0, 39], [17, 5]:
        mask = torch.arange(40) <= torch.tensor(positions).reshape(2, 1, 1, 1)
        expected = sdpa(*(torch.tensor(x).float() for x in (q, k, v)), mask, enable_gqa=True)
        result = step(q, k, v, np.array(positions, np.int32))
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)


def test_dropout_is_that_of_the_whole_matrix_of_weights(backend, normal):
    q, k, v = (kr.asarray(normal(2, length, 4)) for length in (17, 21, 21))
    key = kr.asarray([5, 6], dtype=kr.int32)
    expected = kf.dropout(kr.softmax(q @ k.mT / 2), key, 0.25) @ v
    result = kf.attention(q, k, v, dropout=0.25, key=key)
    np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-5)


def test_the_scores_are_never_all_in_memory(normal):
    x = normal(4096, 4)
    with kr.use_backend("cpu"):
        backward = kr.grad(lambda x: kr.sum(kf.attention(x, x, x)))
        backward(kr.asarray(x[:2]))
        tracemalloc.start()
        try:
            backward(kr.asarray(x))
            assert tracemalloc.get_traced_memory()[1] < 4096 * 4096 * 4 / 4
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("keys", "count"), [(2, 3), (40, 53), (128, 157), (5000, 157)])
def test_few_keys_make_few_blocks_of_queries(keys, count):
    facts = AttentionFacts((), 1, 1, 20_000, keys, 4, 4, 1.0, heads_first=True, causal=False)
    blocks = [range(20_000)[rows] for rows, _ in facts.blocks()]
    assert len(blocks) == count and [*itertools.chain(*blocks)] == [*range(20_000)]
