"""Checking and timing one contender."""

import gc
import statistics
import time
from dataclasses import dataclass, field, replace

import kernelry as kr
from kernelry_conformance.bench.suite import Contender, NotComparable, Trial

SAMPLES = 7
SECONDS_A_SAMPLE = 0.03
MOST_SECONDS = 5.0
MOST_RUNS_A_SAMPLE = 2000
_PAUSE, _MOST_PAUSES = 0.01, 50


@dataclass(frozen=True)
class Measurement:
    """The median seconds a run, and the samples' range over it; or why there is none."""

    seconds: float | None = None
    spread: float | None = None
    first_seconds: float | None = None
    notes: dict[str, float] = field(default_factory=dict)
    skipped: str | None = None
    error: str | None = None


def measure(contender: Contender) -> Measurement:
    """Prepare a contender, check its first result, and time it."""
    try:
        trial = contender()
        try:
            found = _check_and_time(trial)
            return replace(found, seconds=trial.seconds()) if trial.seconds else found
        finally:
            trial.close()
    except ImportError as error:
        return Measurement(skipped=f"{error.name} is not installed")
    except NotComparable as reason:
        return Measurement(skipped=str(reason))
    except (kr.OutOfMemoryError, kr.LimitError) as error:  # The rows are sized for large GPUs.
        return Measurement(skipped=f"it does not fit the device: {error}")
    except Exception as error:
        return Measurement(error=f"{type(error).__name__}: {error}")
    finally:
        gc.collect()


def _check_and_time(trial: Trial) -> Measurement:
    trial.wait()
    _settle()
    start = time.perf_counter()
    result = trial.run()
    trial.wait()
    first = time.perf_counter() - start
    trial.check(result)
    del result
    if trial.once:
        return Measurement(first, 0.0, first, dict(trial.notes()))
    _settle()
    # Recording compilers do their work on the second and third runs.
    warm = min(_sample(trial, 1) for _ in range(3))
    runs = 1
    while runs < MOST_RUNS_A_SAMPLE and warm * runs < SECONDS_A_SAMPLE * 0.7:
        runs = min(MOST_RUNS_A_SAMPLE, max(runs + 1, int(SECONDS_A_SAMPLE / warm)))
        warm = _sample(trial, runs)
    count = max(3, min(SAMPLES, int(MOST_SECONDS / (warm * runs))))
    samples = [_sample(trial, runs) for _ in range(count)]
    median = statistics.median(samples)
    return Measurement(median, (max(samples) - min(samples)) / median, first, dict(trial.notes()))


def _settle() -> None:
    """Wait until no thread spins, as those of BLAS and of the peers do after their last work."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - used < _PAUSE / 10:
            return


def _sample(trial: Trial, runs: int) -> float:
    run, start = trial.run, time.perf_counter()
    for _ in range(runs):
        run()
    trial.wait()
    return (time.perf_counter() - start) / runs
