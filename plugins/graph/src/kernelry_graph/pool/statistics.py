"""What a pool has done so far."""

import threading
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

_RECENT_REQUESTS = 1000


@dataclass(frozen=True)
class PoolStatistics:
    """Counts since the pool was made. Latencies cover the last 1,000 results, waiting included."""

    completed: int
    failed: int
    timed_out: int
    cancelled: int
    rejected: int
    waiting: int
    running: int
    model_calls: int
    restarts: int
    median_ms: float | None
    p99_ms: float | None


class Tally:
    """Thread-safe counters behind `PoolStatistics`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._seconds: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    def count(self, event: str) -> None:
        """Add one to a field of the statistics."""
        with self._lock:
            self._counts[event] += 1

    def complete(self, seconds: float) -> None:
        """Count a result that took this long."""
        with self._lock:
            self._counts["completed"] += 1
            self._seconds.append(seconds)

    def snapshot(self, waiting: int, running: int) -> PoolStatistics:
        """Return the figures as they are now."""
        with self._lock:
            counts, seconds = self._counts.copy(), list(self._seconds)
        median, p99 = (np.percentile(seconds, [50, 99]) * 1e3).tolist() if seconds else (None, None)
        events = ("completed", "failed", "timed_out", "cancelled", "rejected")
        return PoolStatistics(
            **{event: counts[event] for event in (*events, "model_calls", "restarts")},
            waiting=waiting,
            running=running,
            median_ms=median,
            p99_ms=p99,
        )
