"""Whole models through the device and `torch.compile`, beside eager PyTorch."""

import functools
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import kernelry as kr
from kernelry_conformance.bench import NotComparable, Suite, Trial, check_close

# A workload -> its row's name, its tolerance, and opencl's targets when compiled and when eager.
_ROWS = {
    "bert_forward": ("BERT-base forward, float16", 1e-2, 1.0, 0.4),
    "bert_training": ("BERT-base training step, float32", 1e-3, 0.8, 0.5),
    "resnet_training": ("ResNet-50 training step, float32", 2e-2, 0.7, 0.5),
    "small_operator": ("one small operator", 1e-6, None, 0.25),
}

_workers: list[Any] = []


def _in_worker(method: str, *args: Any) -> Any:
    module = importlib.import_module(f"{__package__}.worker")
    if method == "start":
        return _workers.append(module.Worker(*args))
    return getattr(module if method == "expected" else _workers[0], method)(*args)


class _Workload:
    """Makes a trial of each contender, in a process of its own."""

    def __init__(self, name: str, small: bool, tolerance: float) -> None:
        self._name, self._small, self._tolerance = name, small, tolerance
        self._expected: list[Any] = []

    def ours(self, *, compiled: bool) -> Trial:
        backend = kr.find_backend(kr.get_backend())
        if backend is not None and not self._small and backend.buffer_kind == "numpy":
            raise NotComparable("at full size this is for a GPU; try --small")
        is_model = self._name != "small_operator"
        if backend is not None and is_model and not backend.has_dtype(kr.int64):
            raise NotComparable("it has no int64, which PyTorch's models index and count in")
        return self._trial(kr.get_backend(), compiled=compiled)

    def pytorch(self, *, tf32: bool = False) -> Trial:
        if tf32 and self._small:
            raise NotComparable("this peer is only timed at full size")
        return self._trial(None, tf32=tf32)

    def _trial(self, backend: str | None, *, compiled: bool = False, tf32: bool = False) -> Trial:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pending = [0]

        def ask(*request: Any) -> Any:
            return process.submit(_in_worker, *request).result()

        def run() -> None:
            pending[0] += 1

        def wait() -> None:
            """The runs are sent together, since a message takes longer than a small operator."""
            ask("run", pending.pop())
            pending.append(0)

        def check(_: None) -> None:
            for got, wanted in zip(ask("summary"), self._expected, strict=True):
                check_close(got, wanted, 0.2 if tf32 else self._tolerance)

        try:
            self._expected = self._expected or ask("expected", self._name, self._small)
            ask("start", self._name, self._small, backend, compiled, tf32)
        except BaseException:
            process.shutdown()
            raise
        return Trial(run, check, wait, lambda: ask("notes"), process.shutdown)


def add_rows(suite: Suite) -> None:
    """Adds each workload, compiled and eager."""
    for name, (title, tolerance, *targets) in _ROWS.items():
        workload = _Workload(name, suite.small, tolerance)
        peers = {"pytorch": functools.partial(workload.pytorch)}
        if name == "resnet_training":  # PyTorch's default rounds a convolution's inputs.
            peers["pytorch, tf32"] = functools.partial(workload.pytorch, tf32=True)
        for compiled, target in zip((True, False), targets, strict=True):
            if target is not None:
                suite.add(
                    f"from PyTorch: {title}, {'compiled' if compiled else 'eager'}",
                    functools.partial(workload.ours, compiled=compiled),
                    peers,
                    targets={"opencl": target},
                )
