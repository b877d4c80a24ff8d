"""`safetensors.torch.load_file` for the device, which that package's own list of devices lacks.

peft loads every adapter to PyTorch's accelerator, so without this it could load none.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from kernelry_torch.device.storage_operators import NAME


class _Moving:
    """A file that is open for the host, whose tensors go on to the device."""

    def __init__(self, file: Any, device: str) -> None:
        self._file, self._device = file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> Any:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: x.to(self._device) for name, x in self._file.get_tensors().items()}


@contextlib.contextmanager
def _moving(opened: Any, device: str) -> Iterator[_Moving]:
    with opened as file:
        yield _Moving(file, device)


def _open(original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if str(device).partition(":")[0] != NAME:
        return original(filename, framework, device, **options)
    return _moving(original(filename, framework, "cpu", **options), str(device))


def register() -> None:
    """Replace what `load_file` opens files with, so that names imported earlier work too."""
    with contextlib.suppress(ImportError):
        module: Any = importlib.import_module("safetensors.torch")
        module.safe_open = functools.partial(_open, module.safe_open)
