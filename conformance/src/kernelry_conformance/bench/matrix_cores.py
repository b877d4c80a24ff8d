"""The rows of float16 convolution and attention, which need matrix cores to keep up."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
from kernelry_conformance.bench.libraries import Array, Function, Kernelry, PyTorch
from kernelry_conformance.bench.suite import Suite, Trial, check_close

_TOLERANCE = 3e-3


class _Work(NamedTuple):
    """One function in kernelry and in PyTorch, and in NumPy for the last member of the batch."""

    ours: Function
    theirs: Function
    exact: Function


def add_rows(suite: Suite) -> None:
    """Add the rows. Those of attention need kernelry-fused."""
    batch, side, channels = (2, 14, 32) if suite.small else (64, 56, 128)
    name = f"3x3 convolution, {batch}x{side}x{side}x{channels}"
    shapes = [(batch, side, side, channels), (3, 3, channels, channels)]
    _add(suite, name, shapes, _CONVOLUTION, {"opencl": 0.5, "vulkan": 0.3})
    if not any(each.name == "fused" and not each.error for each in kr.plugins()):
        return
    for size in (16,) if suite.small else (64, 128):
        shape = (2, 2, 96, size) if suite.small else (4, 16, 4096, size)
        name = f"causal attention, {'x'.join(map(str, shape))}"
        _add(suite, name, [shape] * 3, _CAUSAL, {"opencl": 0.75, "vulkan": 0.35})
        _add(suite, f"{name}, with its gradient", [shape] * 4, _CAUSAL_BOTH_WAYS, {})
    shape = (2, 2, 96, 16) if suite.small else (32, 12, 512, 64)
    name = f"attention written out under jit, {'x'.join(map(str, shape))}"
    written_out = _Work(kr.jit(_written_out), _their_attention, _exact_attention)
    _add(suite, name, [shape] * 3, written_out, {"opencl": 0.7, "vulkan": 0.35})


def _add(
    suite: Suite,
    name: str,
    shapes: Sequence[tuple[int, ...]],
    work: _Work,
    targets: Mapping[str, float],
) -> None:
    @functools.cache
    def problem() -> tuple[list[Array], Array]:
        random = np.random.default_rng(0)
        inputs = [random.standard_normal(shape, np.float32).astype(np.float16) for shape in shapes]
        return inputs, work.exact(*inputs)

    def prepare(make_library: Callable[[], Any], function: Function) -> Trial:
        library, (inputs, expected) = make_library(), problem()
        tensors = [*map(library.tensor, inputs)]
        return Trial(
            functools.partial(library.prepare(function, jit=False), *tensors),
            lambda result: check_close(library.read(result)[-1], expected, _TOLERANCE),
            library.wait,
        )

    peers = {"pytorch": functools.partial(prepare, PyTorch, work.theirs)}
    ours, backends = functools.partial(prepare, Kernelry, work.ours), ("opencl", "vulkan", "webgpu")
    name = f"float16 {name}"
    suite.add(name, ours, peers, targets=targets, backends=backends, release=problem.cache_clear)


def _exact_convolution(x: Array, filter: Array) -> Array:
    padded = np.pad(x[-1].astype(float), [(1, 1), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))
    return np.tensordot(patches, filter.astype(float), ((3, 4, 2), (0, 1, 2)))


def _their_convolution(x: Any, filter: Any) -> Any:
    """With the channels last in memory, as tensor cores want them."""
    conv2d = importlib.import_module("torch").nn.functional.conv2d
    return conv2d(x.permute(0, 3, 1, 2), filter.permute(3, 2, 0, 1), padding=1).permute(0, 2, 3, 1)


def _weights(q: Array, k: Array, causal: bool) -> Array:
    powers = np.exp(q @ k.T * q.shape[-1] ** -0.5)
    powers = np.tril(powers) if causal else powers
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _exact_attention(*inputs: Array, causal: bool = False) -> Array:
    heads = zip(*(x[-1].astype(np.float32) for x in inputs), strict=True)
    return np.stack([_weights(q, k, causal) @ v for q, k, v in heads])


def _exact_key_gradient(*inputs: Array) -> Array:
    def of_head(q: Array, k: Array, v: Array, dy: Array) -> Array:
        weights, dweights = _weights(q, k, causal=True), dy @ v.T
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        return np.asarray(dscores.T @ q * q.shape[-1] ** -0.5)

    return np.stack([*map(of_head, *(x[-1].astype(np.float32) for x in inputs))])


def _causal(*inputs: kr.Tensor) -> Any:
    return kr.run_kernel("kernelry.Attention", inputs, {"causal": True})[0]


def _written_out(q: kr.Tensor, k: kr.Tensor, v: kr.Tensor) -> kr.Tensor:
    return kr.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


def _their_attention(*inputs: Any, causal: bool = False) -> Any:
    functional = importlib.import_module("torch").nn.functional
    return functional.scaled_dot_product_attention(*inputs, is_causal=causal)


def _their_key_gradient(*inputs: Any) -> Any:
    leaves, dy = [x.detach().requires_grad_() for x in inputs[:3]], inputs[3]
    average = _their_attention(*leaves, causal=True)
    return importlib.import_module("torch").autograd.grad(average, leaves, dy)[1]


_CONVOLUTION = _Work(functools.partial(kr.conv2d, pad=1), _their_convolution, _exact_convolution)
_CAUSAL = _Work(
    _causal, *(functools.partial(f, causal=True) for f in (_their_attention, _exact_attention))
)
_CAUSAL_BOTH_WAYS = _Work(
    lambda q, k, v, dy: kr.vjp(_causal, q, k, v)[1](dy)[1], _their_key_gradient, _exact_key_gradient
)
