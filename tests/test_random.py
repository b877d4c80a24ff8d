"""The random stream is Threefry's, the same on every backend, and has the right distributions."""

import numpy as np
import pytest
from scipy import stats

import kernelry as kr

# Seed, count and result, from the known-answer tests published with Random123.
THREEFRY_2X32_20 = [
    ([0, 0, 0, 0], [0x6B200159, 0x99BA4EFE]),
    ([0xFFFFFFFF] * 4, [0x1CB996FC, 0xBB002BE7]),
    ([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]),
]


@pytest.fixture
def generator():
    with kr.use_backend("cpu"):
        yield kr.random.Generator(1)


def test_keys_are_the_published_threefry_values(backend):
    generator = kr.random.Generator(0)
    for state, expected in THREEFRY_2X32_20:
        generator.state.assign(np.array(state, np.uint32).view(np.int32))
        assert generator.key().numpy().view(np.uint32).tolist() == expected


def test_the_count_of_draws_carries_past_32_bits(backend):
    generator = kr.random.Generator(0)
    generator.state.assign([5, 6, -1, 0])
    generator.key()
    assert generator.state.tolist() == [5, 6, 0, 1]


def draws():
    generator = kr.random.Generator(2**40 + 3)
    exact = generator.uniform(999), generator.integers(-7, 2**31 - 1, 999)
    return [each.numpy() for each in (*exact, generator.normal(999))]


def test_one_seed_gives_one_stream_on_every_backend(gpu_backend):
    with kr.use_backend("cpu"):
        expected = draws()
    uniform, integers, normal = draws()
    np.testing.assert_array_equal(uniform, expected[0])
    np.testing.assert_array_equal(integers, expected[1])
    np.testing.assert_allclose(normal, expected[2], atol=1e-5)


@pytest.mark.parametrize("dtype", [kr.float32, kr.float64])
def test_real_draws_follow_their_distributions(generator, dtype):
    uniform = generator.uniform(20_000, low=-2, high=3, dtype=dtype).numpy()
    normal = generator.normal(20_000, mean=1, stddev=2, dtype=dtype).numpy()
    assert stats.kstest(uniform, stats.uniform(-2, 5).cdf).pvalue > 0.001
    assert stats.kstest(normal, stats.norm(1, 2).cdf).pvalue > 0.001
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.03


def test_uniform_never_rounds_up_to_its_upper_end(generator):
    assert generator.uniform(50_000, dtype=kr.float16).numpy().max() < 1


def test_a_wide_range_of_integers_has_no_bias(generator):
    values = generator.integers(-(2**31), 2**30, 30_000).numpy().astype(np.int64)
    assert stats.chisquare(np.bincount(values % 3)).pvalue > 0.001
    assert stats.chisquare(np.bincount((values + 2**31) >> 30)).pvalue > 0.001


def test_multinomial_follows_the_logits_and_skips_impossible_classes(backend):
    logits = kr.asarray([[-np.inf, 100.0, -np.inf, 100.0 + np.log(3), -np.inf]])
    counts = np.bincount(kr.random.Generator(1).multinomial(logits, 8000).numpy()[0], minlength=5)
    assert counts[[0, 2, 4]].tolist() == [0, 0, 0]
    assert stats.chisquare(counts[[1, 3]], [2000, 6000]).pvalue > 0.001


def test_every_permutation_is_equally_likely(generator):
    drawn = [tuple(generator.permutation(3).tolist()) for _ in range(600)]
    orders, counts = np.unique(drawn, axis=0, return_counts=True)
    assert np.sort(orders).tolist() == [[0, 1, 2]] * 6
    assert stats.chisquare(counts).pvalue > 0.001


def test_a_recorded_function_continues_the_stream_and_follows_a_new_seed(generator):
    recorded = kr.jit(lambda: kr.random.uniform(3))
    kr.random.seed(5)
    expected = [kr.random.uniform(3).tolist() for _ in range(3)]
    assert expected[0] != expected[1]
    for _ in range(2):
        kr.random.seed(5)
        assert [recorded().tolist() for _ in range(3)] == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator: generator.seed(1.5),
        lambda generator: generator.uniform(3, low=1, high=0),
        lambda generator: generator.uniform(3, dtype=kr.int32),
        lambda generator: generator.normal(-1),
        lambda generator: generator.integers(3, 3),
        lambda generator: generator.integers(0, 2**31 + 1),
        lambda generator: generator.integers(0, 300, dtype=kr.uint8),
        lambda generator: generator.multinomial(kr.zeros((2, 0))),
    ],
)
def test_an_impossible_draw_is_refused(generator, draw):
    with pytest.raises(kr.KernelryError):
        draw(generator)
