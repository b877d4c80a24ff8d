"""Runs the doctor, the kit and the benchmark, so that no driver's crash or hang ends the run."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import kernelry as kr
from kernelry_conformance.agenda import Agenda
from kernelry_conformance.progress import run_with_progress
from kernelry_conformance.results import BackendResult, KernelResult
from kernelry_conformance.runner import empty_report

_KERNELRY = (sys.executable, "-P", "-X", "utf8", "-u", "-m", "kernelry")
_CRASH = "Windows fatal exception" if sys.platform == "win32" else "Fatal Python error"
_MOST_HANGS = 3
_CASES_A_ROW = 5
_LOG_LINES = 30
_ORDERLY_ENDS = "some results were wrong", "no row matches"


@dataclass
class Benchmark:
    """One backend's rows, as `kernelry bench --json` has them, and why they end if it is early."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    small: bool = False
    error: str = "it was not run"

    @property
    def problem(self) -> str:
        """What went wrong, or nothing."""
        failed = sum(bool(ours["error"]) for row in self.rows for ours in row["backends"].values())
        return self.error or (f"{failed} of {len(self.rows)} rows failed" if failed else "")

    @property
    def verdict(self) -> str:
        """How it went, in a line."""
        timed = [ours for row in self.rows for ours in row["backends"].values() if ours["seconds"]]
        done = f"timed {len(timed)} of {len(self.rows)} rows" if self.rows else "no row matches"
        return self.problem.partition("\n")[0] or done


class _KeepsHanging(Exception):
    pass


class Survey:
    """What is known of this machine so far. `options` are for `kernelry bench`."""

    def __init__(self, agenda: Agenda, backends: Sequence[str], options: Sequence[str]) -> None:
        self._agenda, self._asked, self._options = agenda, backends, options
        self.doctor = ""
        self.in_software: list[str] = []
        self.kit = empty_report(agenda, [])
        self.benchmarks: dict[str, Benchmark] = {}

    @property
    def passed(self) -> bool:
        """Whether every backend passed the kit, and there were rows, of which none went wrong."""
        timed = self.benchmarks.values()
        return self.kit.passed and any(x.rows for x in timed) and not any(x.problem for x in timed)

    def steps(self) -> Iterator[str]:
        """Do the work, saying what comes next before each part."""
        yield "Looking for devices"
        found = self._ask_doctor()
        started = [name for name, each in found.items() if "error" not in each]
        self.in_software = [name for name in started if found[name]["emulated"]]
        telling = [name for name in started if name not in (*self.in_software, "cpu")]
        names = list(dict.fromkeys(self._asked or telling or started or found))
        self.kit = empty_report(self._agenda, names)
        self.benchmarks = {name: Benchmark() for name in names}
        for name in names:
            if name not in started:
                self.kit.backends[name].error = found.get(name, {}).get("error", "it was not found")
        # Every kit comes before any benchmark, since it is shorter and matters more.
        for name in (names := [name for name in names if name in started]):
            yield f"Testing {name} on {found[name]['device']}"
            if self._test(name).error.endswith("hung"):
                self.benchmarks[name].error = "it was not run, since the backend hangs"
        for name in names:
            if not self.kit.backends[name].error.endswith("hung"):
                yield f"Timing {name}"
                self._time(name)

    def _ask_doctor(self) -> dict[str, dict[str, Any]]:
        command = [*_KERNELRY, "doctor", "--json"]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        for line in done.stdout.splitlines():  # A plugin may print as it loads.
            if line.startswith('{"version"'):
                findings = json.loads(line)
                self.doctor = findings["text"]
                return dict(findings["backends"])
        self.doctor = done.stderr
        raise kr.KernelryError(f"`kernelry doctor` failed:\n{_last_lines(done.stderr)}")

    def _test(self, name: str) -> BackendResult:
        part, hung = replace(self.kit, backends={name: self.kit.backends[name]}), []

        def watch(result: KernelResult) -> None:
            if any("it hung" in failure.message for failure in result.failures):
                hung.append(result.name)
            if len(hung) == _MOST_HANGS:
                raise _KeepsHanging

        try:
            finished = run_with_progress(self._agenda, part, watch)
        except _KeepsHanging:
            finished, part.backends[name].error = True, f"given up after {', '.join(hung)} hung"
        finally:
            self.kit.backends |= part.backends
        if not finished:
            raise KeyboardInterrupt
        return part.backends[name]

    def _time(self, name: str) -> None:
        timed = self.benchmarks[name] = Benchmark(error="it was interrupted")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file, log = Path(folder, "rows.json"), Path(folder, "log.txt")
            command = [*_KERNELRY, "bench", f"--backend={name}", f"--json={file}", *self._options]
            silence = _CASES_A_ROW * self._agenda.settings.timeout
            try:
                status = _run_until_silent(command, log, silence)
            finally:
                with contextlib.suppress(OSError, ValueError):
                    content = json.loads(file.read_bytes())
                    timed.rows, timed.small = content["rows"], content["small"]
            said = log.read_text("utf-8", "replace")
        if status is None:
            timed.error = f"it hung: nothing was timed in {silence:g} s\n{_last_lines(said)}"
        elif status and not any(each in said for each in _ORDERLY_ENDS):
            timed.error = f"it ended early, with status {status}\n{_last_lines(said)}"
        else:
            timed.error = ""


def _run_until_silent(command: list[str], log: Path, silence: float) -> int | None:
    """Show a command's output and give its status, or None if it said nothing for too long."""
    # A pipe would be held open by the processes of a command that was killed.
    with log.open("wb") as output, log.open(encoding="utf-8", errors="replace") as shown:
        environment = os.environ | {"PYTHONFAULTHANDLER": "1"}
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
        try:
            heard = time.monotonic()
            while time.monotonic() - heard < silence:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                if text := shown.read():
                    print(text, end="", flush=True)
                    heard = time.monotonic()
                if process.returncode is not None:
                    return process.returncode
            return None
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A driver can keep it from dying.
                process.wait(10)


def _last_lines(text: str) -> str:
    """The end of a log, or the start of the traceback of a crash, which has the cause."""
    before, crash, after = text.strip().partition(_CRASH)
    lines = before.splitlines()[-(5 if crash else _LOG_LINES) :]
    return "\n".join([*lines, *(crash + after).splitlines()[:_LOG_LINES]])
