"""`kernelry bench`: each backend timed beside its peers in one run, every result checked first.

A plugin adds rows in the hook `kernelry_benchmarks(suite)`.
"""

from kernelry_conformance.bench.suite import Contender, NotComparable, Suite, Trial, check_close

__all__ = ["Contender", "NotComparable", "Suite", "Trial", "check_close"]
