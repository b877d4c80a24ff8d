"""The bias and activation that end a fused product or convolution."""

from collections.abc import Callable

import numpy as np

from kernelry_conformance.draws import Array
from kernelry_conformance.standard.elementwise import elu, leaky_relu, sigmoid

ACTIVATIONS = ("linear", "relu", "relu6", "elu", "leakyrelu", "prelu", "sigmoid")


def fused(linear: Callable[..., Array]) -> Callable[..., Array]:
    """The reference of the fused form of a kernel of two inputs."""

    def reference(
        first: Array,
        second: Array,
        bias: Array | None = None,
        slopes: Array | None = None,
        activation: str = "linear",
        leakyrelu_alpha: float = 0.2,
        **attrs: object,
    ) -> Array:
        x = linear(first, second, **attrs) + (0 if bias is None else bias)
        match activation:
            case "relu" | "relu6":
                return np.clip(x, 0, 6 if activation == "relu6" else np.inf)
            case "elu":
                return elu(x)
            case "leakyrelu":
                return leaky_relu(x, leakyrelu_alpha)
            case "prelu" if slopes is not None:
                return leaky_relu(x, slopes)
            case "sigmoid":
                return sigmoid(x)
        return x

    return reference
