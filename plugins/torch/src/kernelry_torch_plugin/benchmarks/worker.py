"""A contender's own process. PyTorch has one accelerator for each: CUDA, or kernelry."""

import importlib
from typing import Any

import torch

import kernelry as kr
from kernelry_torch_plugin.benchmarks import workloads


class Worker:
    """One workload on a kernelry backend or, without one, on PyTorch's best device."""

    def __init__(
        self, name: str, small: bool, backend: str | None, compiled: bool, tf32: bool
    ) -> None:
        if backend is None:
            device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
            torch.backends.cudnn.allow_tf32 = tf32
            torch.backends.cudnn.benchmark = True
        else:
            device = "kernelry"
            kr.set_backend(backend)
            importlib.import_module("kernelry_torch")
        self._device = getattr(torch, device)
        self._work = _seeded(name, workloads.Setting(device, small, compiled))
        self._latest: Any = None

    def run(self, times: int) -> None:
        """Do the work so many times, and wait for the device."""
        run, is_first = self._work.run, self._latest is None
        with kr.fallback("error"):
            for _ in range(times):
                self._latest = run()
            self._device.synchronize()
        if is_first and self._device is torch.cuda:
            # The algorithms that cuDNN tries and drops would double its peak.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def summary(self) -> list[Any]:
        """That of the latest run."""
        return _arrays(self._work.summary(self._latest))

    def notes(self) -> dict[str, float]:
        """The peak memory, where the device tells it."""
        figures = {"peak MB": "max_memory_allocated", "reserved MB": "max_memory_reserved"}
        found = {note: getattr(self._device, name, None) for note, name in figures.items()}
        return {note: peak() / 1e6 for note, peak in found.items() if peak}


def _seeded(name: str, setting: workloads.Setting) -> workloads.Work:
    torch.manual_seed(0)
    work: workloads.Work = getattr(workloads, name)(setting)
    return work


def _arrays(tensors: list[torch.Tensor]) -> list[Any]:
    return [each.cpu().float().numpy() for each in tensors]


def expected(name: str, small: bool) -> list[Any]:
    """The summary of a workload's first run by PyTorch on the host, in float32."""
    work = _seeded(name, workloads.Setting("cpu", small, distinct=True))
    return _arrays(work.summary(work.run()))
