"""Recorded cases that are known to be wrong, with the answers to check instead.

An entry matches one line by its whole content, and every run that uses it says so.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernelry_conformance.case import Case
from kernelry_conformance.draws import Array


class _Erratum(NamedTuple):
    digest: str
    correct: Callable[[Array], Array]
    reason: str


_ERRATA = {
    "DenseBincount-0000": _Erratum(
        "432990c107ca53f8f76eb8d0ec4729640506aff147478c9daab8906cc696561d",
        lambda counts: np.minimum(counts, 1),
        "the file has counts, since TensorFlow.js ignores binary_output for a vector; "
        "checked against the ones and zeros that TensorFlow 2.22 gives",
    ),
}


def corrected(case: Case, record: dict[str, Any]) -> Case:
    """The case that was read from `record`, with its erratum applied if it has one."""
    erratum = _ERRATA.get(str(record.get("id")))
    if erratum is None or case.outputs is None or _digest(record) != erratum.digest:
        return case
    return replace(case, outputs=list(map(erratum.correct, case.outputs)), erratum=erratum.reason)


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
