"""The requests that take their steps together, with all that the next step needs on the device."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

import kernelry as kr
from kernelry.authoring import run
from kernelry_nn.engine.requests import Request
from kernelry_nn.engine.steps import Steps, integers
from kernelry_nn.sampling import Sampling, has_penalties, penalized, penalties_of, usage_of

_PADDING = Request([0], 0, Sampling(temperature=0, seed=0), frozenset(), None)
# Past these, float32 would make the temperature 0 or infinite.
_COLDEST, _HOTTEST = 1e-30, 1e30


class Progress(NamedTuple):
    """Each row's last token, its position, and what `usage_of` gives if any row has penalties."""

    tokens: kr.Tensor
    positions: kr.Tensor
    usage: kr.Tensor | None


def draw(
    logits: kr.Tensor,
    positions: kr.Tensor,
    usage: kr.Tensor | None,
    seeds: kr.Tensor,
    settings: kr.Tensor,
    vocabulary: int,
) -> Progress:
    """Chooses each row's next token. Its seed and position alone decide the noise."""
    logits = kr.astype(logits[:, :vocabulary], kr.float32, copy=False)
    if usage is not None:
        logits = penalized(logits, usage, *(settings[:, n : n + 1] for n in range(4, 7)))
    keys = kr.stack([seeds, positions], axis=1)
    tokens = run("kernelry.SampleTokens", logits, keys, settings[:, :4])
    if usage is not None:
        usage = kr.where(kr.arange(vocabulary) == tokens[:, None], usage + 2, usage)
    return Progress(tokens, positions + 1, usage)


def _settings(sampling: Sampling, vocabulary: int) -> tuple[float, ...]:
    temperature = sampling.temperature and min(max(sampling.temperature, _COLDEST), _HOTTEST)
    top_k = min(sampling.top_k or vocabulary, vocabulary) % vocabulary
    top_p = max(sampling.top_p, _COLDEST)
    return temperature, top_k, top_p, sampling.min_p, *penalties_of(sampling)


class Batch:
    """Requests by their slots, padded to `rows`. A step's inputs are the last step's outputs."""

    def __init__(
        self,
        members: Mapping[int, Request],
        rows: int,
        vocabulary: int,
        drawer: Callable[..., Progress],
    ) -> None:
        self.members, self._vocabulary, self._draw = dict(members), vocabulary, drawer
        self.steps_left = min(each._limit - len(each.tokens) for each in members.values())
        padding = rows - len(members)
        requests = [*members.values(), *[_PADDING] * padding]
        self._slots = integers([*members, *[-1] * padding])
        self._seeds = integers([each._seed for each in requests])
        settings = [_settings(each.sampling, vocabulary) for each in requests]
        self._settings = kr.asarray(np.array(settings, np.float32))
        usage = None
        if any(has_penalties(each.sampling) for each in requests):
            usage = integers([usage_of(each.prompt, each.tokens, vocabulary) for each in requests])
        tokens = [(each.tokens or each.prompt)[-1] for each in requests]
        positions = [len(each.prompt) + len(each.tokens) - 1 for each in requests]
        # A padding row stays before the first key, so that it attends to nothing.
        positions[len(members) :] = [-(2**28)] * padding
        self._progress = Progress(integers(tokens), integers(positions), usage)

    def step(self, steps: Steps) -> kr.Tensor:
        """Queues the model and the draw of each row's next token, and gives those."""
        tokens, positions, _ = self._progress
        return self.draw(steps.extend(tokens, self._slots, positions))

    def draw(self, logits: kr.Tensor) -> kr.Tensor:
        """Queues the draw alone."""
        _, *state = self._progress
        self._progress = self._draw(logits, *state, self._seeds, self._settings, self._vocabulary)
        self.steps_left -= 1
        return self._progress.tokens
