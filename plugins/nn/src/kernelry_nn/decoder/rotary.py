"""How far each pair of a head turns from one position to the next."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kernelry.authoring import require

Scaling = Literal["default", "linear", "llama3", "yarn"]


def yarn_amplitude(factor: float) -> float:
    """YaRN's usual `amplitude`, which keeps attention as sharp over a longer context."""
    return 1 + 0.1 * math.log(max(factor, 1))


@dataclass(frozen=True)
class Rotary:
    """Rotary positions, and the scaling that stretches them over a longer context.

    Attributes:
        scaling: "linear" slows all pairs by `factor`. "llama3" and "yarn" slow those that turn
            fewer than `slow_turns` times in `original_context` positions, keep those that turn more
            than `fast_turns` times, and blend the ones between.
        whole_pairs: Whether YaRN's blend begins and ends at whole pairs.
        amplitude: Multiplies queries and keys.
        divisors: Slow each pair further. GGUF stores Llama 3's scaling so.
    """

    base: float = 10000.0
    scaling: Scaling = "default"
    factor: float = 1.0
    original_context: int = 1
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    whole_pairs: bool = True
    amplitude: float = 1.0
    divisors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require(1 < self.base < math.inf, f"the rotary base must be above 1, not {self.base}")
        for name in ("factor", "original_context", "slow_turns", "amplitude"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"the rotary {name} must be above 0, not {value}")
        require(self.slow_turns <= self.fast_turns < math.inf, "the rotary blend ends too early")
        require(all(0 < x < math.inf for x in self.divisors), "rotary divisors must be above 0")

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """The angle of each pair at position 1.

        >>> Rotary(16, "linear", factor=2).frequencies(4).tolist()
        [0.5, 0.125]
        """
        pairs = np.arange(head_size // 2)
        plain = self.base ** (-2 * pairs / head_size)
        kept = np.zeros(len(pairs)) + (self.scaling == "default")
        if self.scaling == "llama3":
            turns = plain * self.original_context / math.tau
            kept = (turns - self.slow_turns) / (self.fast_turns - self.slow_turns or 1e-9)
        elif self.scaling == "yarn":
            first, last = (self._pair(x, head_size) for x in (self.fast_turns, self.slow_turns))
            if self.whole_pairs:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            kept = 1 - (pairs - first) / (last - first or 1e-3)
        kept = kept.clip(0, 1)
        scaled = plain * (kept + (1 - kept) / self.factor)
        return np.asarray(scaled / np.array(self.divisors or 1), np.float32)

    def _pair(self, turns: float, head_size: int) -> float:
        """Which pair turns so many times in the original context."""
        return head_size / 2 * math.log(self.original_context / (turns * math.tau), self.base)
