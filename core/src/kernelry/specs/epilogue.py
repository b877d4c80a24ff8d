"""The check of the bias and activation that fused products and convolutions end with."""

from kernelry.errors import InvalidArgumentError
from kernelry.specification import Meta
from kernelry.specs.checks import broadcast_shapes, one_of

ACTIVATIONS = ("linear", "relu", "relu6", "elu", "leakyrelu", "prelu", "sigmoid")


def check_epilogue(
    output: Meta, bias: Meta | None, prelu_activation_weights: Meta | None, activation: str
) -> None:
    """Refuse an unknown activation, and a bias or slope that does not broadcast to `output`."""
    one_of(activation, ACTIVATIONS, "activation")
    if activation == "prelu" and prelu_activation_weights is None:
        raise InvalidArgumentError("the activation 'prelu' needs prelu_activation_weights")
    for name, given in (("bias", bias), ("prelu_activation_weights", prelu_activation_weights)):
        if given is not None and broadcast_shapes(given.shape, output.shape) != output.shape:
            raise InvalidArgumentError(
                f"{name} has shape {given.shape}, "
                f"which does not broadcast to the result's {output.shape}"
            )
