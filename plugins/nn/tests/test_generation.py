import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import kernelry as kr
import kernelry_nn as nn
from kernelry_nn.generation import Decoder, generate_tokens
from kernelry_nn.storage.gpt2 import parameter_name

pytestmark = pytest.mark.usefixtures("on_cpu")

CONFIG = nn.GPTConfig(4, context=8, layers=2, heads=2, width=16, initial_std=0.3)


def log_probabilities(model, tokens):
    logits = model(kr.asarray(tokens)).numpy()
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_a_cache_gives_the_logits_of_the_whole_text_and_slides_when_full(positions):
    model = nn.GPT(replace(CONFIG, positions=positions))
    tokens = np.random.default_rng(0).integers(0, 4, (2, 10), np.int32)
    decoder = Decoder(model, rows=2, capacity=99)
    got = [decoder.start(tokens[:, :3]), *(decoder.extend(tokens[:, n]) for n in range(3, 10))]
    within, slid = model(kr.asarray(tokens[:, :8]))[:, 2:], model(kr.asarray(tokens[:, 5:]))[:, 3:]
    np.testing.assert_allclose(np.stack(got, 1), np.hstack([within, slid]), atol=1e-4)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (nn.Sampling(), [0.1, 0.4, 0.2, 0.3]),
        (nn.Sampling(temperature=0), [0, 1, 0, 0]),
        (nn.Sampling(temperature=1e-320), [0, 1, 0, 0]),
        (nn.Sampling(temperature=0.5), np.array([1, 16, 4, 9]) / 30),
        (nn.Sampling(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (nn.Sampling(top_k=99, top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_asked_for(sampling, expected):
    logits, random = np.log(np.float32([0.1, 0.4, 0.2, 0.3])), np.random.default_rng(0)
    counts = Counter(sampling.choose(logits, random) for _ in range(2000))
    assert sorted(counts) == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose([counts[token] / 2000 for token in range(4)], expected, atol=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_search_as_wide_as_the_tree_finds_the_likeliest_text(seed):
    model = nn.GPT(CONFIG, seed)
    texts = np.array([(1, *rest) for rest in itertools.product(range(4), repeat=3)], np.int32)
    chosen = np.take_along_axis(log_probabilities(model, texts[:, :-1]), texts[:, 1:, None], 2)
    found = generate_tokens(Decoder(model, 16, 4), [1], 3, nn.Sampling(beams=16))
    assert list(found) == texts[chosen.sum((1, 2)).argmax(), 1:].tolist()


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_stops_before_the_end_token(beams):
    model, sampling = nn.GPT(CONFIG), nn.Sampling(temperature=0, beams=beams)
    likeliest = int(log_probabilities(model, [[1]]).argmax())
    tokens = list(generate_tokens(Decoder(model, beams, 8), [1], 7, sampling, end_token=likeliest))
    assert likeliest not in tokens and len(tokens) < 7


@pytest.mark.parametrize("seed", [6, 9, 12, 13, 20, 34])
def test_beam_search_finds_the_text_that_transformers_finds(seed):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    size, end, random = 3 + seed % 6, 0, np.random.default_rng(seed)
    shape = {"layers": 1, "heads": 2, "width": 16, "initial_std": 0.4}
    model = nn.GPT(nn.GPTConfig(size, context=16, norm="layer", bias=True, **shape), seed)
    config = transformers.GPT2Config(
        vocab_size=size, n_positions=16, n_embd=16, n_layer=1, n_head=2, eos_token_id=end
    )
    reference, arrays = transformers.GPT2LMHeadModel(config).eval(), model.arrays()
    for name, parameter in reference.named_parameters():
        parameter.data = torch.tensor(arrays[parameter_name(name)])
    for beams, count in itertools.product((2, 3, 5), (1, 2, 6, 13)):
        prompt = random.integers(1, size, 3).tolist()
        options = {"num_beams": beams, "max_new_tokens": count, "pad_token_id": end}
        expected = reference.generate(torch.tensor([prompt]), **options)[0, 3:].tolist()
        decoder, sampling = Decoder(model, beams, 16), nn.Sampling(beams=beams)
        found = generate_tokens(decoder, prompt, count, sampling, end_token=end)
        assert list(found) == [token for token in expected if token != end], (beams, count)


def test_min_p_keeps_the_tokens_near_the_likeliest():
    logits, random = np.log(np.float32([0.1, 0.5, 0.15, 0.25])), np.random.default_rng(0)
    for sampling in nn.Sampling(min_p=0.4), nn.Sampling(top_p=0.95, min_p=0.4):
        drawn = np.bincount([sampling.choose(logits, random) for _ in range(1500)]) / 1500
        np.testing.assert_allclose(drawn, [0, 2 / 3, 0, 1 / 3], atol=0.04)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_heavy_penalty_repeats_nothing(beams):
    model, tokenizer = (
        nn.GPT(nn.GPTConfig(8, layers=1, width=16)),
        nn.CharacterTokenizer("abcdefgh"),
    )
    sampling = nn.Sampling(0, beams=beams, presence_penalty=100)
    assert sorted("".join(nn.generate(model, tokenizer, "a", 8, sampling))) == list("abcdefgh")
