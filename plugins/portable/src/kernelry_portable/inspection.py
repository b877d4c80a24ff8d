"""For authors: the source that a kernel prints as, and a checked run of it in NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
from kernelry_portable.kernel_function import NUMPY_TARGET, plan_portably
from kernelry_portable.planning.execution import run_in_numpy
from kernelry_portable.planning.scheduling import print_launch, target_for
from kernelry_portable.rendering.c99 import C99
from kernelry_portable.rendering.dialect import Dialect
from kernelry_portable.runtime.interface import Limits

Inputs = Mapping[str, Any] | Sequence[Any]


def dialects() -> dict[str, Dialect]:
    """Return the installed dialects by name. A plugin adds its own in `kernelry_dialects`."""
    found = {C99.name: C99}
    kr.call_hook("kernelry_dialects", dialects=found)
    return found


def source(
    kernel: kr.Spec | str,
    inputs: Inputs,
    attrs: Mapping[str, Any] | None = None,
    *,
    dialect: Dialect | str = "opencl",
) -> str:
    """Return the text of the programs that a portable kernel gives for a call. Needs no device.

    The inputs may be tensors, NumPy arrays or `Meta`s.

    >>> "expf(" in source("Exp", [np.zeros(3, np.float32)], dialect="c99")
    True
    """
    if isinstance(dialect, str):
        known = dialects()
        if dialect not in known:
            raise kr.InvalidArgumentError(f"no dialect is named {dialect!r}; there are {[*known]}")
        dialect = known[dialect]
    limits = Limits(workgroups="barrier" in dialect.templates)
    call, _ = _infer(kernel, inputs, attrs)
    planned = plan_portably(call, target_for(dialect, limits))
    texts = (print_launch(launch, dialect, limits).shader.source for launch in planned.launches)
    return "\n".join(dict.fromkeys(texts))


def evaluate(
    kernel: kr.Spec | str, inputs: Inputs, attrs: Mapping[str, Any] | None = None
) -> NDArray[Any] | tuple[NDArray[Any], ...]:
    """Run a portable kernel in NumPy, on memory that starts as garbage, checking every access.

    Raises:
        KernelSourceError: With the line of an index out of range, a misaligned 4-wide access or a
            barrier that only some threads reach.

    >>> evaluate("Neg", [np.ones(2, np.float32)]).tolist()
    [-1.0, -1.0]
    """
    call, given = _infer(kernel, inputs, attrs)
    planned = plan_portably(call, replace(NUMPY_TARGET, locate=True))
    arrays = [
        np.array(each.numpy() if isinstance(each, kr.Tensor) else each, meta.dtype)
        for each, (_, meta) in zip(given, call.flat_inputs, strict=True)
    ]
    flat = run_in_numpy(planned, arrays, check=True)
    results = [each.reshape(meta.shape) for each, meta in zip(flat, call.outputs, strict=True)]
    return tuple(results) if call.several else results[0]


def _infer(
    kernel: kr.Spec | str, inputs: Inputs, attrs: Mapping[str, Any] | None
) -> tuple[kr.KernelCall, list[Any]]:
    """Return the call that the kernel sees, after the spec's casts, and the flat inputs."""
    spec = kr.get_spec(kernel)
    arranged = spec.arrange(inputs)
    flat: list[Any] = []

    def describe(given: Any, dtype: kr.DType | None) -> Any:
        if isinstance(given, list):
            return [describe(each, dtype) for each in given]
        if given is None:
            return None
        if not hasattr(given, "shape"):
            raise kr.DTypeError(f"an input must be a tensor, an array or a Meta, not {given!r:.80}")
        flat.append(given)
        return kr.Meta(tuple(given.shape), given.dtype if dtype is None else dtype)

    casts = spec.infer([describe(given, None) for given in arranged], attrs).casts
    flat.clear()
    pairs = zip(arranged, spec.inputs, strict=True)
    return spec.infer([describe(given, casts.get(each.name)) for given, each in pairs], attrs), flat
