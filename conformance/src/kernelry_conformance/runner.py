"""Takes an agenda's cases to a backend and gathers the results."""

from __future__ import annotations

import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import kernelry as kr
from kernelry_conformance.agenda import Agenda
from kernelry_conformance.judging import Judge
from kernelry_conformance.kit import Kit
from kernelry_conformance.packing import pack_each
from kernelry_conformance.results import (
    STATUSES,
    BackendResult,
    Failure,
    KernelResult,
    Outcome,
    Report,
)
from kernelry_conformance.session import Description, plugin_errors, unmade
from kernelry_conformance.settings import Settings
from kernelry_conformance.worker import InProcess, Worker, WorkerError

Progress = Callable[[str, KernelResult], object]

_INTERRUPTED = "the run was interrupted"
# `--timeout` is for the backend, and a reference may be far slower than that.
_MAKING_SECONDS = 600


def conform(*backends: str, kit: Kit | None = None, **settings: Any) -> Report:
    """Run the kit on backends, as `kernelry conform` does. The keywords are those of `Settings`.

    `kit` holds the cases to run, by default those of `installed_kit()`.

    >>> report = conform("cpu", kernels=["Sqrt"], quick=True)
    >>> report.passed, report.backends["cpu"].kernels["Sqrt"].status
    (True, 'native')
    """
    require_registered(backends)
    agenda = Agenda(Settings(**settings), kit)
    report = empty_report(agenda, backends)
    run_agenda(agenda, report)
    return report


def require_registered(backends: Sequence[str]) -> None:
    """Refuse an unknown name, before the seconds that planning a whole run takes."""
    registered = [config.name for config in kr.backends()]
    if unknown := [name for name in backends if name not in registered]:
        name, colon, device = str(unknown[0]).partition(":")
        if not (colon and name in registered):
            kr.set_backend(str(unknown[0]))  # Raises, and names the package that has it.
        raise kr.RegistryError(
            f"no backend is named {unknown[0]!r}; registered: {', '.join(registered)}. "
            f"To test that device, give {name} --option device={device}"
        )


def empty_report(agenda: Agenda, backends: Sequence[str]) -> Report:
    """The report of a run that has yet to reach any of its backends."""
    results = {name: BackendResult(name, error=_INTERRUPTED) for name in backends}
    settings = agenda.settings
    return Report(results, settings.seed, settings.quick, agenda.without_cases, settings.jit)


def run_agenda(agenda: Agenda, report: Report, progress: Progress | None = None) -> None:
    """Fill in `report`, telling `progress(backend, result)` of each kernel as it finishes.

    If the run is interrupted, the report holds what was done, and does not pass.
    """
    for backend in report.backends:
        with closing(Runner(agenda, backend)) as runner:
            report.backends[backend] = runner.result
            try:
                runner.run_all(progress)
            except BaseException:
                runner.result.error = _INTERRUPTED
                raise


class Runner:
    """Runs an agenda's kernels on one backend, in long-lived workers."""

    def __init__(self, agenda: Agenda, backend: str) -> None:
        self._plan, self._backend, settings = agenda, backend, agenda.settings
        registrations = pack_each([kr.own_registrations()])[0] if settings.isolate else None
        self._makers = {} if registrations is None else _pack_makers(agenda)
        self._workers: list[Worker | InProcess] = (
            [InProcess(backend, settings.options)]
            if registrations is None
            else [
                Worker(backend, settings.options, registrations, settings.timeout)
                for _ in range(settings.jobs)
            ]
        )
        self._idle: queue.LifoQueue[Worker | InProcess] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._started = False
        self._holds: dict[str, bool] = {}
        self._closed = False
        self.result = BackendResult(backend, isolated=registrations is not None)
        self.result.plugin_errors = plugin_errors()

    def start(self) -> bool:
        """Start the backend, once. If it does not start, `result.error` says why."""
        if not self._started and not self.result.error:
            try:
                with self._worker() as worker:
                    self.result.device = worker.call("device")
                    self.result.plugin_errors |= worker.call("plugin_errors")
                self._started = True
            except kr.KernelryError as error:
                said = "did not start" in str(error)
                self.result.error = str(error) if said else f"the backend does not start: {error}"
        return not self.result.error

    def run_all(self, progress: Progress | None = None) -> None:
        """Run everything in the agenda."""
        if not self.start():
            return
        pool = ThreadPoolExecutor(len(self._workers))
        try:
            each = pool.map if len(self._workers) > 1 else map
            for result in each(self._run, self._plan.names):
                self._record(result)
                if progress:
                    progress(self._backend, result)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def run(self, name: str) -> KernelResult:
        """Run one kernel or check on the started backend."""
        return self._record(self._run(name))

    def close(self) -> None:
        """End the workers."""
        self._closed = True
        for worker in self._workers:
            worker.close(at_once=bool(self.result.error))

    def _record(self, result: KernelResult) -> KernelResult:
        table = self.result.kernels if result.name in self._plan.kernels else self.result.checks
        table[result.name] = result
        return result

    @contextmanager
    def _worker(self) -> Iterator[Worker | InProcess]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def _run(self, name: str) -> KernelResult:
        result = KernelResult(
            name,
            may_fall_back=self._plan.may_fall_back(name),
            known_failure=name in self._plan.settings.known_failures,
        )
        started = time.perf_counter()
        with self._worker() as worker:
            if name in self._plan.kernels:
                outcomes = list(self._run_cases(worker, result))
            else:
                outcomes = [self._run_check(worker, result)]
        result.seconds = round(time.perf_counter() - started, 3)
        _summarise(result, outcomes)
        return result

    def _run_check(self, worker: Worker | InProcess, result: KernelResult) -> Outcome:
        try:
            outcome: Outcome = worker.call("check_backend", result.name)
        except WorkerError as error:
            outcome = Outcome("failed", str(error))
        if outcome.status == "failed":
            command = self._plan.settings.command(self._backend, result.name)
            result.failures.append(Failure(result.name, "", outcome.detail, command))
        return outcome

    def _run_cases(self, worker: Worker | InProcess, result: KernelResult) -> Iterator[Outcome]:
        settings = self._plan.settings
        fallback_fails = not (settings.fallback or result.may_fall_back)
        judge = Judge(worker, settings, result)
        makers, loaded = self._makers.get(result.name), None
        for place, planned in enumerate(self._plan.kernels[result.name]):
            call, lost = "", False
            try:
                if planned.needs and not self._has_dtype(worker, planned.needs):
                    continue
                if loaded is None:
                    loaded = bool(makers and worker.call("load", makers, patience=_MAKING_SECONDS))
                if loaded:
                    made = worker.call("make", place, patience=_MAKING_SECONDS)
                else:
                    made = worker.call("hold", planned.make())
                if made is None:
                    continue
                if isinstance(made, Description):
                    call = made.call
                    _note(result, made)
                    outcome = judge.judge(planned.name, fallback_fails)
                else:
                    outcome = made
            except WorkerError as error:
                stage = "" if call else "while the case was being made, "
                outcome, lost = Outcome("failed", f"{stage}{error}"), True
            except Exception as error:
                outcome = unmade(error)
            if outcome.status == "failed":
                command = settings.command(self._backend, result.name, planned.name)
                result.failures.append(Failure(planned.name, call, outcome.detail, command))
            yield outcome._replace(derived=planned.derived)
            if lost or self._closed:
                return

    def _has_dtype(self, worker: Worker | InProcess, dtype: str) -> bool:
        if dtype not in self._holds:
            self._holds[dtype] = worker.call("holds", dtype)
        return self._holds[dtype]


def _pack_makers(agenda: Agenda) -> dict[str, bytes | None]:
    """Making cases is most of a run's work, so the workers make those that can be sent."""
    makers = ([planned.make for planned in cases] for cases in agenda.kernels.values())
    return dict(zip(agenda.kernels, pack_each(makers), strict=True))


def _note(result: KernelResult, case: Description) -> None:
    for dtype, tolerance in case.tolerances.items():
        relative, absolute = map(max, result.tolerances.get(dtype, (0.0, 0.0)), tolerance)
        result.tolerances[dtype] = relative, absolute


def _summarise(result: KernelResult, outcomes: list[Outcome]) -> None:
    result.cases = dict(Counter(each.status for each in outcomes if not each.derived))
    result.derived = dict(Counter(each.status for each in outcomes if each.derived))
    # A kernel is free to decline a call that its author never wrote down.
    outcomes = [
        each for each in outcomes if each.status == "failed" or not each.derived
    ] or outcomes
    ran = [outcome for outcome in outcomes if outcome.status != "refused"]
    result.needs = sorted({name for each in ran for name in each.needs})
    deciding = [each for each in ran if not each.foreign or each.status == "failed"] or ran
    if deciding:
        details = {outcome.status: outcome.detail for outcome in deciding}
        result.status = next(status for status in reversed(STATUSES) if status in details)
        result.note = "" if result.failures else details[result.status]
        result.may_fall_back |= all(outcome.foreign for outcome in ran)
    elif outcomes:
        result.status, result.note = "native", "only refusals were tested"
