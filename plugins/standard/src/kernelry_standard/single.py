"""Calling a kernel that has one output."""

from typing import Any

import kernelry as kr


def run(kernel: str, /, *inputs: kr.Tensor | None, **attrs: Any) -> kr.Tensor:
    """Run a kernel of one output, on inputs in its spec's order."""
    result: kr.Tensor = kr.run_kernel(kernel, inputs, attrs)
    return result
