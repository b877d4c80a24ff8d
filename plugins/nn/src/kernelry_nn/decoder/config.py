"""The configuration of a decoder, and the tensors that it calls for."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kernelry.authoring import require
from kernelry_nn.decoder.rotary import Rotary

MOST_LAYERS = 4096
_SIZES = "vocabulary", "context", "layers", "heads", "key_heads", "head_size", "width", "hidden"


@dataclass(frozen=True)
class DecoderConfig:
    """The shape of a decoder. The defaults of the settings are Llama's.

    Attributes:
        context: The most tokens that the model sees at once.
        key_heads: Runs of `heads / key_heads` heads share their keys and values.
        hidden: The width of each block's gated layer.
        family: The `model_type` under which the model is saved.
        tied: Whether the embeddings also give the logits.
        window: A query sees only this many keys, but in the layers that `full_layers` lists.
        window_rotary: Replaces `rotary` in the layers that have the window.
        score_divisor: Scores are divided by the root of this; by default, of `head_size`.
        head_norms: Whether each head of the queries and keys is normalised.
        output_norms: Whether what a block adds to the residual stream is normalised.
        scaled_embeddings: Whether embeddings are multiplied by the root of `width`.
        logit_cap: Logits become `logit_cap * tanh(logits / logit_cap)`.
        initial_std: The spread of a new model's weights.
    """

    vocabulary: int
    context: int = 64
    layers: int = 4
    heads: int = 4
    key_heads: int = 4
    head_size: int = 32
    width: int = 128
    hidden: int = 384
    family: str = "llama"
    epsilon: float = 1e-5
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    tied: bool = True
    rotary: Rotary = field(default_factory=Rotary)
    window: int | None = None
    full_layers: tuple[int, ...] = ()
    window_rotary: Rotary | None = None
    score_divisor: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    hidden_bias: bool = False
    head_norms: bool = False
    output_norms: bool = False
    scaled_embeddings: bool = False
    logit_cap: float | None = None
    initial_std: float = 0.02

    def __post_init__(self) -> None:
        for name in (*_SIZES, "window", "score_divisor", "logit_cap"):
            value = getattr(self, name)
            require(value is None or 0 < value < 2**31, f"{name} must be above 0, not {value}")
        require(self.layers <= MOST_LAYERS, f"{self.layers} layers are more than {MOST_LAYERS}")
        require(0 <= self.epsilon < math.inf, f"epsilon must be at least 0, not {self.epsilon}")
        require(self.head_size % 2 == 0, f"head_size must be even, not {self.head_size}")
        require(
            self.heads % self.key_heads == 0,
            f"{self.key_heads} heads of keys must divide the {self.heads} heads",
        )
        for rotary in filter(None, (self.rotary, self.window_rotary)):
            count, pairs = len(rotary.divisors), self.head_size // 2
            require(count in (0, pairs), f"there are {count} rotary divisors for {pairs} pairs")

    def window_of(self, layer: int) -> int | None:
        """How many keys a query of a layer sees, or None for all before it."""
        is_full = layer in self.full_layers or (self.window or 0) >= self.context
        return None if is_full else self.window

    def rotary_of(self, layer: int) -> Rotary:
        """The rotary positions of a layer."""
        is_windowed = self.window is not None and layer not in self.full_layers
        return (self.window_rotary if is_windowed else None) or self.rotary

    def scale_of(self, layer: int) -> float:
        """What multiplies the scores of a layer's attention."""
        return self.rotary_of(layer).amplitude ** 2 / math.sqrt(
            self.score_divisor or self.head_size
        )

    def require_same(self, other: "DecoderConfig", place: str) -> None:
        """Raises unless what was written to `place` and read again computes the same."""
        require(other.shapes() == self.shapes(), f"{place} cannot say this model's biases or norms")
        for name in ("activation", "scaled_embeddings"):
            require(getattr(other, name) == getattr(self, name), f"{place} cannot say its {name}")
        ours, theirs = self._numbers(other.context), other._numbers(other.context)
        for name, numbers in ours.items():
            is_same = np.allclose(theirs[name], numbers, rtol=1e-5, atol=0)
            require(is_same, f"{place} cannot say this model's {name}")

    def _numbers(self, context: int) -> dict[str, Any]:
        layers = range(self.layers)
        return {
            "epsilon": self.epsilon,
            "logit_cap": self.logit_cap or 0,
            "windows": [min(self.window_of(layer) or context, context) for layer in layers],
            "scale of attention": [self.scale_of(layer) for layer in layers],
            "rotary scaling": [self.rotary_of(n).frequencies(self.head_size) for n in layers],
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, by its name. A matrix is [outputs, inputs]."""
        width, hidden = self.width, self.hidden
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        matrices = {
            "query": (queries, width, self.qkv_bias),
            "key": (keys, width, self.qkv_bias),
            "value": (keys, width, self.qkv_bias),
            "output": (width, queries, self.output_bias),
            "gate": (hidden, width, self.hidden_bias),
            "up": (hidden, width, self.hidden_bias),
            "down": (width, hidden, self.hidden_bias),
        }
        norms = {"attention_norm": width, "hidden_norm": width}
        if self.head_norms:
            norms |= {"query_norm": self.head_size, "key_norm": self.head_size}
        if self.output_norms:
            norms |= {"output_norm": width, "down_norm": width}
        block: dict[str, tuple[int, ...]] = {f"{n}.weight": (size,) for n, size in norms.items()}
        for name, (outputs, inputs, has_bias) in matrices.items():
            block[f"{name}.weight"] = outputs, inputs
            if has_bias:
                block[f"{name}.bias"] = (outputs,)
        shapes = {"tokens.weight": (self.vocabulary, width), "norm.weight": (width,)}
        if not self.tied:
            shapes["head.weight"] = self.vocabulary, width
        layers = range(self.layers)
        return shapes | {f"blocks.{n}.{name}": x for n in layers for name, x in block.items()}
