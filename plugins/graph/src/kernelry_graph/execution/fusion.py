"""Folding what follows a convolution or matrix product into its weights.

Frozen models spell batch normalisation as per-channel arithmetic. With constant weights, any
chain of it is a scale of the weights and one bias, which a fused op applies with the activation.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelry_graph.attributes import Array
from kernelry_graph.execution.evaluation import Key, Step
from kernelry_graph.mapping import Value
from kernelry_graph.ops import op_table
from kernelry_graph.ops.normalization import DEFAULT_EPSILON

_FUSED_TYPES = {
    "Conv2D": "_FusedConv2D",
    "DepthwiseConv2dNative": "FusedDepthwiseConv2dNative",
    "MatMul": "_FusedMatMul",
}
_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu", "Sigmoid")


class _Chain:
    """`activation(product * scale + bias)`, grown one step at a time."""

    def __init__(self, head: Step, weights: Array, constants: dict[Key, Value]) -> None:
        self._head, self._weights, self._constants = head, weights, constants
        if head.type == "DepthwiseConv2dNative":
            self._channel_shape = weights.shape[2:]
        elif head.binding.attrs.get("transpose_b"):
            self._channel_shape = (len(weights), 1)
        else:
            self._channel_shape = weights.shape[-1:]
        channels = int(np.prod(self._channel_shape))
        self._scale, self._bias = np.ones(channels), np.zeros(channels)
        self._activation: str | None = None
        self._attrs: dict[str, Any] = {}
        self.result = head.outputs[0]

    def _per_channel(self, key: Key) -> Array | None:
        value = self._constants.get(key)
        if not isinstance(value, np.ndarray) or value.ndim > self._weights.ndim:
            return None
        fits = value.size == 1 or value.shape[-1] == value.size == self._scale.size
        return value.reshape(-1).astype(np.float64) if fits else None

    def _affine(self, step: Step, operands: Sequence[Array]) -> tuple[Any, Any] | None:
        first = step.inputs[0] == self.result
        if step.type in ("Add", "AddV2"):
            return 1, operands[0]
        if step.type == "Mul":
            return operands[0], 0
        if step.type == "Sub":
            return (1, -operands[0]) if first else (-1, operands[0])
        if step.type == "RealDiv" and first:
            return 1 / operands[0], 0
        attrs = step.binding.attrs
        if not first or attrs.get("data_format", "NHWC") != "NHWC":
            return None
        if any(operand.size != self._scale.size for operand in operands):
            return None
        if step.type == "BiasAdd":
            return 1, operands[0]
        if step.type in _BATCH_NORMS and attrs.get("is_training") is False:
            scale, offset, mean, variance = operands
            factor = scale / np.sqrt(variance + attrs.get("epsilon", DEFAULT_EPSILON))
            return factor, offset - mean * factor
        return None

    def absorb(self, step: Step) -> bool:
        """Take in the only step that uses the result, if that is possible."""
        others = [self._per_channel(key) for key in step.inputs if key != self.result]
        operands = [operand for operand in others if operand is not None]
        if len(operands) != len(step.inputs) - 1:
            return False
        if self._activation in ("Relu", "Relu6") and step.type in ("Minimum", "Maximum"):
            # Old Keras wrote relu6 as Relu and then a clip to [0, 6].
            if np.any(operands[0] != (6 if step.type == "Minimum" else 0)):
                return False
            self._activation = "Relu6" if step.type == "Minimum" else self._activation
        elif self._activation is not None:
            return False
        elif step.type in _ACTIVATIONS:
            self._activation = step.type
            if "alpha" in step.binding.attrs:
                self._attrs["leakyrelu_alpha"] = step.binding.attrs["alpha"]
        else:
            with np.errstate(all="ignore"):
                affine = self._affine(step, operands)
                if affine is None:
                    return False
                scale, bias = self._scale * affine[0], self._bias * affine[0] + affine[1]
                if not np.isfinite(np.array([scale, bias], np.float32)).all():
                    return False
            self._scale, self._bias = scale, bias
        self.result = step.outputs[0]
        return True

    def fused_step(self) -> Step:
        """Return one step for the whole chain, and add its weights to the constants."""
        head, dtype = self._head, self._weights.dtype
        weights, bias = head.inputs[1], object()
        if np.any(self._scale != 1):
            weights = object()
            with np.errstate(all="ignore"):
                scaled = self._weights * self._scale.reshape(self._channel_shape)
                self._constants[weights] = scaled.astype(dtype)
        self._constants[bias] = self._bias.astype(dtype)
        fused_ops = ("BiasAdd", *filter(None, [self._activation]))
        attrs = {**head.binding.attrs, **self._attrs, "fused_ops": fused_ops}
        binding = op_table()[_FUSED_TYPES[head.type]].bind(attrs, [dtype] * 3)
        return Step(head.name, binding, (head.inputs[0], weights, bias), (self.result,))


def _constant_weights(step: Step, constants: dict[Key, Value]) -> Array | None:
    if step.type not in _FUSED_TYPES or step.binding.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    weights = constants.get(step.inputs[1])
    if not isinstance(weights, np.ndarray) or weights.dtype != np.float32 or not weights.size:
        return None
    return weights if weights.ndim == (2 if step.type == "MatMul" else 4) else None


def fuse(steps: list[Step], constants: dict[Key, Value], results: Sequence[Key]) -> list[Step]:
    """Return the steps with each chain made one. New weights are added to `constants`."""
    users: defaultdict[Key, list[Step | None]] = defaultdict(list)
    for step in steps:
        for key in (*step.inputs, *step.guards):
            users[key].append(step)
    for key in results:
        users[key].append(None)

    def movable(step: Step) -> bool:
        return not (step.guards or any(users[key] for key in (step.token, *step.outputs[1:])))

    fused, absorbed = [], set()
    for step in steps:
        weights = _constant_weights(step, constants)
        if weights is not None and movable(step):
            chain = _Chain(step, weights, constants)
            while len(users[chain.result]) == 1:
                user = users[chain.result][0]
                if user is None or not (user.outputs and movable(user) and chain.absorb(user)):
                    break
                absorbed.add(user)
            if chain.result != step.outputs[0]:
                step = chain.fused_step()
        if step not in absorbed:
            fused.append(step)
    return fused
