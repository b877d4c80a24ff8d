"""Text from a model, a token at a time, with a KV cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
from kernelry.authoring import require
from kernelry_nn.decoder import model as decoders
from kernelry_nn.engine.engine import Engine
from kernelry_nn.engine.steps import Steps, integers
from kernelry_nn.errors import CheckpointError
from kernelry_nn.gpt import GPT, KVCache
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.sampling import (
    Sampling as Sampling,
    has_penalties,
    largest,
    penalized,
    penalties_of,
    usage_of,
)
from kernelry_nn.text.streaming import stream_after
from kernelry_nn.text.tokenization import Tokenizer

_USUAL_CONTEXT = 4096


class Rows(Protocol):
    """Gives the logits that follow some rows of tokens, as the rows grow."""

    def start(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]: ...
    def extend(self, tokens: Sequence[int]) -> NDArray[np.float32]: ...
    def select(self, rows: Sequence[int]) -> None: ...


class Decoder:
    """Gives the logits that follow some rows of tokens, as the rows grow.

    Each new token is one recorded step. When `capacity` tokens are cached, the older half is
    forgotten.
    """

    def __init__(self, model: GPT, rows: int, capacity: int) -> None:
        self._model, self._capacity = model, min(capacity, model.config.context)
        self._cache = KVCache(model.config, rows, self._capacity)
        self._cached = np.zeros((rows, 0), np.int32)
        self._recorded_step = kr.jit(self._step)

    def start(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        """The logits [rows, vocabulary] after tokens [rows, length], with nothing before them."""
        self._cached = np.ascontiguousarray(tokens[:, -self._capacity :])
        self._cache.position.assign(kr.asarray(0))
        return _finite(self._step(kr.asarray(self._cached)))

    def extend(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits after one more token in each row."""
        column = np.array(tokens, np.int32)[:, None]
        self._cached = np.hstack([self._cached, column])
        if self._cached.shape[1] > self._capacity:
            return self.start(self._cached[:, -math.ceil(self._capacity / 2) :])
        return _finite(self._recorded_step(kr.asarray(column)))

    def select(self, rows: Sequence[int]) -> None:
        """Makes row `i` go on from what was row `rows[i]`."""
        self._cached, chosen = self._cached[list(rows)], kr.asarray(list(rows))
        for layer in self._cache.layers:
            layer.assign(kr.take(layer, chosen, axis=0))

    def _step(self, tokens: kr.Tensor) -> kr.Tensor:
        return self._model(tokens, cache=self._cache)


class _SlotRows:
    """Rows in the slots of a 16-bit cache. They start alike, and must fit it."""

    def __init__(self, model: decoders.Decoder, rows: int, capacity: int) -> None:
        self._steps, self._rows, self._length = Steps(model, rows, capacity), rows, 0

    def start(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        self._length, prompt = 0, tokens[0].tolist()
        while self._length < len(prompt):
            taken, logits = self._steps.feed(0, self._length, prompt[self._length :])
            self._length += taken
        self.select([0] * self._rows)
        return np.tile(_finite(logits), (self._rows, 1))

    def extend(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        inputs = tokens, range(self._rows), [self._length] * self._rows
        self._length += 1
        return _finite(self._steps.extend(*map(integers, inputs)))

    def select(self, rows: Sequence[int]) -> None:
        for layer in self._steps.layers:
            layer.assign(kr.take(layer, integers(rows), axis=0))


def _finite(logits: kr.Tensor) -> NDArray[np.float32]:
    values = logits.numpy().reshape(len(logits), -1)
    if not np.isfinite(values).all():
        raise CheckpointError("the model's logits are not finite: its weights are damaged")
    return values


def generate_tokens(
    decoder: Rows,
    prompt: Sequence[int],
    count: int,
    sampling: Sampling,
    *,
    end_token: int | None = None,
    vocabulary: int | None = None,
) -> Iterator[int]:
    """Up to `count` tokens below `vocabulary` that follow a prompt, stopping before `end_token`.

    The decoder needs a row for each beam.
    """
    require(len(prompt) > 0, "the prompt is empty; give at least one character")
    if not count:
        return iter(())
    logits = decoder.start(np.tile(np.array(prompt, np.int32), (sampling.beams, 1)))
    stop = [] if end_token is None else [end_token]
    penalize = functools.partial(_penalize, sampling, prompt)
    if sampling.beams > 1:
        return iter(_beam_search(decoder, logits, count, stop, vocabulary, penalize))
    return _sample(decoder, logits[:, :vocabulary], count, end_token, sampling, penalize)


def _penalize(sampling: Sampling, prompt: Sequence[int], scores: Any, texts: Any) -> Any:
    """Each row of scores, after the penalties for the prompt and the row's text."""
    if not has_penalties(sampling):
        return scores
    usage = np.stack([usage_of(prompt, text, scores.shape[1]) for text in texts])
    return penalized(scores, usage, *penalties_of(sampling))


def _sample(
    decoder: Rows,
    logits: NDArray[np.float32],
    count: int,
    end_token: int | None,
    sampling: Sampling,
    penalize: Callable[[Any, Any], Any],
) -> Iterator[int]:
    random, vocabulary = np.random.default_rng(sampling.seed), logits.shape[1]
    text: list[int] = []
    for left in reversed(range(count)):
        token = sampling.choose(penalize(logits[:, :vocabulary], [text])[0], random)
        if token == end_token:
            return
        yield token
        text.append(token)
        if left:
            logits = decoder.extend([token])


def _beam_search(
    decoder: Rows,
    logits: NDArray[np.float32],
    count: int,
    stop: list[int],
    vocabulary: int | None,
    penalize: Callable[[Any, Any], Any],
) -> list[int]:
    """The finished text with the best mean log-probability a token, as `transformers` finds it.

    A text is finished by a stop token or by `count`. The search stops early once each beam has
    a finished text, and no live one has a better mean than the worst of those.
    """
    beams = len(logits)
    texts: list[list[int]] = [[] for _ in range(beams)]
    scores = np.array([0.0] + [-math.inf] * (beams - 1))
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, count + 1):
        shifted = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64)
        shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        totals = scores[:, None] + penalize(shifted[:, :vocabulary], texts)
        for row, token in zip(*_best_continuations(totals), strict=True):
            if token in stop or length == count:
                text = texts[row] if token in stop else [*texts[row], token]
                finished.append((totals[row, token] / length, text))
        finished = sorted(finished, key=lambda each: -each[0])[:beams]
        totals[:, stop] = -math.inf
        rows, tokens = _best_continuations(totals)
        texts = [[*texts[row], token] for row, token in zip(rows, tokens, strict=True)]
        scores = totals[rows, tokens]
        if length == count or (len(finished) == beams and scores[0] / length <= finished[-1][0]):
            break
        decoder.select(rows)
        logits = decoder.extend(tokens)
    return finished[0][1]


def _best_continuations(totals: NDArray[np.float64]) -> tuple[list[int], list[int]]:
    """The rows and the tokens of as many of the largest totals as there are rows."""
    rows, tokens = np.divmod(largest(totals.ravel(), len(totals)), totals.shape[1])
    return rows.tolist(), tokens.tolist()


def follow(
    loaded: LanguageModel, prompt: Sequence[int], count: int, sampling: Sampling
) -> Iterator[int]:
    """Up to `count` tokens of a decoder after a prompt, or as many as its context has room for."""
    model, stop, context = loaded.model, loaded.stop_tokens, loaded.model.config.context
    require(count >= 0, f"the number of tokens must be at least 0, not {count}")
    require(len(prompt) > 0, "the prompt is empty; give at least one character")
    require(
        len(prompt) < context,
        f"the prompt has {len(prompt):,} tokens, which leaves no room in the model's {context:,}",
    )
    if not count:
        return iter(())
    # Caches of one size share their programs, so most prompts get the same.
    needed, vocabulary = len(prompt) + count, min(loaded.tokenizer.size, model.config.vocabulary)
    if sampling.beams > 1:
        rows = _SlotRows(model, sampling.beams, min(context, 1 << max(needed, 256).bit_length()))
        logits = rows.start(np.array([prompt], np.int32))
        penalize, count = functools.partial(_penalize, sampling, prompt), min(needed, context)
        found = _beam_search(rows, logits, count - len(prompt), [*stop], vocabulary, penalize)
        return iter(found)

    def tokens() -> Iterator[int]:
        capacity = min(context, 1 << max(needed - 1, _USUAL_CONTEXT - 1).bit_length())
        with Engine(model, slots=1, context=capacity, vocabulary=vocabulary) as engine:
            yield from engine.submit(prompt, count, sampling, stop=stop)

    return tokens()


def generate(
    model: GPT | decoders.Decoder,
    tokenizer: Tokenizer,
    prompt: str,
    tokens: int,
    sampling: Sampling | None = None,
) -> Iterator[str]:
    """The text that follows a prompt, piece by piece. A faulty prompt raises at once.

    A GPT's draws are made on the host, and it forgets the older half of a full context. A decoder's
    are made on the device, and its text ends with the context.
    """
    loaded, sampling = LanguageModel(model, tokenizer), sampling or Sampling()
    given = loaded.encode_prompt(prompt)
    if not isinstance(model, GPT):
        return stream_after(tokenizer, given, follow(loaded, given, tokens, sampling))
    require(tokens >= 0, f"the number of tokens must be at least 0, not {tokens}")
    following = generate_tokens(
        Decoder(model, sampling.beams, len(given) + tokens),
        given,
        tokens,
        sampling,
        end_token=tokenizer.end_token,
        vocabulary=tokenizer.size,
    )
    return stream_after(tokenizer, given, following)
