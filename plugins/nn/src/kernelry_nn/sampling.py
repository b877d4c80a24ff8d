"""How each token is chosen, and that choice on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelry.authoring import require


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. The penalties apply first, and then the rest in this order.

    Attributes:
        temperature: Divides the logits. At 0 the likeliest token is taken.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Draw from only the fewest likeliest tokens whose probabilities reach this.
        beams: Above 1, search for the likeliest whole text instead of drawing.
        min_p: Draw from only the tokens with at least this share of the likeliest's probability.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens that are in the prompt or have been chosen.
        presence_penalty: Is taken from the logits of the tokens that have been chosen.
        frequency_penalty: The same, for each time that they were.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    beams: int = 1
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        temperature = self.temperature
        require(0 <= temperature < math.inf, f"temperature must be at least 0, not {temperature}")
        require(self.top_k is None or self.top_k > 0, f"top_k must be above 0, not {self.top_k}")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
        require(self.beams > 0, f"beams must be above 0, not {self.beams}")
        require(self.seed is None or self.seed >= 0, f"seed must be at least 0, not {self.seed}")
        require(0 <= self.min_p <= 1, f"min_p must be from 0 to 1, not {self.min_p}")
        for name, least in _LEAST_PENALTIES.items():
            value, bounds = getattr(self, name), f"from {least:g} to {_MOST_PENALTY:g}"
            require(least <= value <= _MOST_PENALTY, f"{name} must be {bounds}, not {value}")

    def choose(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        """Draws one token on the host, from logits that have had their penalties."""
        if self.temperature == 0:
            return int(logits.argmax())
        narrowed = self.top_k is not None or self.top_p < 1
        tokens = largest(logits, self.top_k or len(logits)) if narrowed else np.arange(len(logits))
        with np.errstate(over="ignore"):
            scaled = (logits[tokens] - logits.max()).astype(np.float64) / self.temperature
        weights = np.exp(scaled)
        running = np.cumsum(weights)
        last = np.searchsorted(running, self.top_p * running[-1])
        if self.min_p:
            running = np.cumsum(np.where(weights >= self.min_p, weights, 0))
        return int(tokens[np.searchsorted(running, random.random() * running[last], side="right")])


_MOST_PENALTY = 1e6
_LEAST_PENALTIES = {"repetition_penalty": 1e-6, "presence_penalty": -1e6, "frequency_penalty": -1e6}


def penalties_of(sampling: Sampling) -> tuple[float, float, float]:
    """Those for repetition, presence and frequency."""
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def has_penalties(sampling: Sampling) -> bool:
    """Whether the tokens so far change the logits."""
    return penalties_of(sampling) != (1, 0, 0)


def usage_of(prompt: Sequence[int], chosen: Sequence[int], vocabulary: int) -> NDArray[np.int32]:
    """For each token, twice the times that it was chosen, plus 1 if it is in the prompt."""
    usage = 2 * np.bincount(np.asarray(chosen, np.intp), minlength=vocabulary).astype(np.int32)
    given = np.asarray(prompt, np.intp)
    usage[given[given < vocabulary]] |= 1
    return usage


def penalized(logits: Any, usage: Any, repetition: Any, presence: Any, frequency: Any) -> Any:
    """The logits after the penalties, for NumPy arrays and tensors alike."""
    xp = logits.__array_namespace__()
    scaled = xp.where(logits > 0, logits / repetition, logits * repetition)
    times = xp.astype(usage >> 1, logits.dtype)
    return xp.where(usage > 0, scaled, logits) - xp.where(
        times > 0, presence + frequency * times, 0
    )


def largest(values: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """The places of the largest values, largest first."""
    places = np.argpartition(-values, min(count, len(values)) - 1)[:count]
    return places[np.lexsort((places, -values[places]))]
