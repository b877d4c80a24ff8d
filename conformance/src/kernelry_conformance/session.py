"""The side of a run that holds the backend. It usually lives in a worker process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import kernelry as kr
from kernelry.dtypes import known_dtypes
from kernelry_conformance.backend_checks import CHECKS, Subject
from kernelry_conformance.case import Case
from kernelry_conformance.checking import check_case, describe_error
from kernelry_conformance.draws import DType
from kernelry_conformance.results import Outcome


class Device(NamedTuple):
    """What a started backend says of itself."""

    name: str
    dtypes: frozenset[DType]


class Session:
    """One started backend, with its pool poisoned."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._name, self._options = name, options
        if options:
            kr.set_backend(name, **options)
        backend = kr.find_backend(name)
        if backend is None:
            raise kr.RegistryError(f"no backend is named {name!r}; `kernelry backends` lists them")
        self._backend = backend
        self._backend.poison(True)

    def device(self) -> Device:
        """The device's name and dtypes."""
        dtypes = frozenset(filter(self._backend.has_dtype, known_dtypes()))
        return Device(self._backend.device_name, dtypes)

    def check_case(self, case: Case, fallback_fails: bool) -> Outcome:
        """Run one case."""
        with kr.use_backend(self._name):
            return check_case(self._backend, case, fallback_fails)

    def check_backend(self, check: str) -> Outcome:
        """Run one of the checks of the backend itself."""
        try:
            with kr.use_backend(self._name), kr.fallback("allow"):
                CHECKS[check].run(Subject(self._name, self._backend, self._options))
        except Exception as error:
            return Outcome("failed", describe_error(error))
        return Outcome("native")

    def close(self) -> None:
        """Leave the backend as it was found."""
        self._backend.poison(False)
