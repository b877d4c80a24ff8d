"""A decoder's matrices, which stay in the format in which they came."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

import kernelry as kr
import kernelry_fused as kf
from kernelry_nn.decoder.stored import BLOCKS, StoredTensor, held
from kernelry_nn.modules.module import Module
from kernelry_nn.tensors import cast


class Matrix(Module):
    """A weight [outputs, inputs], from the rows of some tensors of one format."""

    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        form = parts[0].format
        data = np.concatenate([part.read() for part in parts]) if parts[1:] else parts[0].read()
        self.weight: kr.Variable | kf.QuantizedMatrix = (
            kf.QuantizedMatrix.from_bytes(data, form) if form in BLOCKS else kr.Variable(data)
        )

    def __call__(self, x: kr.Tensor, rounding: str) -> kr.Tensor:
        """`x @ weight.T` for `x` [rows, inputs], as `linear` gives it."""
        return kf.linear(x, self.weight, rounding=rounding)

    def rows(self, ids: kr.Tensor) -> kr.Tensor:
        """A row for each id, in float32."""
        if isinstance(self.weight, kf.QuantizedMatrix):
            return self.weight.rows(ids)
        return cast(kf.embedding(self.weight, ids), kr.float32)

    def stored(self) -> StoredTensor:
        """The weight, to be read."""
        if isinstance(self.weight, kf.QuantizedMatrix):
            return StoredTensor(self.weight.shape, self.weight.format, self.weight.to_bytes)
        return held(self.weight)


class Projection(Module):
    """Linear layers of one input. Neighbours of one format are one matrix, and so one launch.

    Attributes:
        parts: The number of outputs of each layer, by its name.
        adapters: By a layer's name, a module whose result is added to that layer's.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor], *names: str) -> None:
        weights = {name: tensors[f"{name}.weight"] for name in names}
        self.inputs = weights[names[0]].shape[1]
        self.parts = {name: weight.shape[0] for name, weight in weights.items()}
        runs = [list(run) for _, run in itertools.groupby(names, lambda x: weights[x].format)]
        self.matrices = [Matrix([weights[name] for name in run]) for run in runs]
        self._places: dict[str, tuple[int, int]] = {}
        for number, run in enumerate(runs):
            starts = itertools.accumulate((self.parts[name] for name in run), initial=0)
            self._places |= {
                name: (number, start) for name, start in zip(run, starts, strict=False)
            }
        self.biases = {
            name: kr.Variable(tensors[f"{name}.bias"].floats())
            for name in names
            if f"{name}.bias" in tensors
        }
        self.adapters: dict[str, Callable[[kr.Tensor], kr.Tensor]] = {}

    def __call__(self, x: kr.Tensor, rounding: str) -> list[kr.Tensor]:
        """Each layer's result [rows, outputs] for `x` [rows, inputs]."""
        joined, results = [matrix(x, rounding) for matrix in self.matrices], []
        for name, (number, start) in self._places.items():
            y = joined[number]
            if y.shape[1] != self.parts[name]:
                y = y[:, start : start + self.parts[name]]
            if name in self.adapters:
                y = y + self.adapters[name](x)
            results.append(y + cast(self.biases[name], y.dtype) if self.biases else y)
        return results

    def tensors(self) -> dict[str, StoredTensor]:
        """Each layer's weight and bias."""
        found = {f"{name}.bias": held(bias) for name, bias in self.biases.items()}
        for name, (number, start) in self._places.items():
            rows = slice(start, start + self.parts[name])
            found[f"{name}.weight"] = self.matrices[number].stored().rows(rows)
        return found
