"""Hyperparameters, and the presets."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from kernelry.authoring import require
from kernelry_nn.gpt import GPTConfig
from kernelry_nn.optimizers import warmup_cosine

Precision = Literal["auto", "float32", "mixed", "bfloat16"]


@dataclass(frozen=True)
class Settings:
    """How to train.

    Attributes:
        accumulate: How many batches each step sums the gradients of.
        learning_rate: The peak. The schedule ends at a tenth of it.
        warmup: The steps up to the peak; at most a tenth of the run.
        betas: AdamW's. SGD takes the first as its momentum.
        clip: The largest global norm of the gradients, or 0 for no limit.
        orthogonal: Project each gradient orthogonal to its weights.
        recompute: Activation checkpointing: less memory for a second forward pass.
        precision: "mixed" computes in float16 with a loss scale, and "bfloat16" needs none.
            "auto" is mixed, or bfloat16 for a `Decoder`, on a real GPU that holds that in two
            bytes, else float32.
    """

    steps: int = 2000
    batch_size: int = 12
    accumulate: int = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 1e-3
    warmup: int = 100
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.1
    clip: float = 1.0
    label_smoothing: float = 0.0
    orthogonal: bool = False
    recompute: bool = False
    precision: Precision = "auto"
    seed: int = 0
    save_every: int = 250
    validate_every: int = 250

    def __post_init__(self) -> None:
        positive = "steps", "batch_size", "accumulate", "learning_rate", "save_every"
        for name in (*positive, "validate_every"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"{name} must be finite and above 0, not {value}")
        for name in ("warmup", "weight_decay", "clip", "label_smoothing"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"{name} must be finite and at least 0, not {value}")
        require(0 <= self.seed < 2**31, f"seed must be from 0 to {2**31 - 1}, not {self.seed}")
        require(self.optimizer in ("adamw", "sgd"), 'optimizer must be "adamw" or "sgd"')
        require(
            self.precision in get_args(Precision),
            'precision must be "auto", "float32", "mixed" or "bfloat16"',
        )

    def learning_rate_at(self, step: int) -> float:
        """The schedule's value for a step, counted from 1."""
        peak, warmup = self.learning_rate, min(self.warmup, self.steps // 10)
        return warmup_cosine(step, peak=peak, final=peak / 10, warmup=warmup, steps=self.steps)


class Preset(NamedTuple):
    """A model, whose vocabulary the text decides, and how to train it."""

    model: GPTConfig
    settings: Settings

    def model_for(self, vocabulary: int) -> GPTConfig:
        """The model with a tokeniser's vocabulary."""
        return replace(self.model, vocabulary=vocabulary)


PRESETS = {
    "small": Preset(
        GPTConfig(1, context=64, layers=4, heads=4, width=128, initial_std=0.05),
        Settings(steps=2000, batch_size=12, learning_rate=2e-3),
    ),
    "medium": Preset(
        GPTConfig(1, context=256, layers=6, heads=6, width=384, dropout=0.2),
        Settings(steps=5000, batch_size=64, learning_rate=1e-3),
    ),
}
