"""Getting past the list of devices in Hugging Face's `kernels`.

A pretrained model asks that package for other layers at each `train()` and `eval()`. It refuses a
device that it doesn't list, though it would only find that it has no layer for it.
"""

import functools
import sys
from typing import Any


def admit_device(device: str) -> None:
    """Let a device through, if the package is in use. This never imports it."""
    if module := sys.modules.get("kernels._internals.layer.kernelize"):
        _admit(module, device)


@functools.cache
def _admit(module: Any, device: str) -> None:
    if validate := getattr(module, "_validate_device_type", None):
        module._validate_device_type = lambda name: None if name == device else validate(name)
