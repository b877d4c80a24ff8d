"""The settings of a run, and the cases that they select."""

from __future__ import annotations

import ast
import difflib
import os
import shlex
import subprocess
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
from kernelry.dtypes import as_dtype, dtype_name
from kernelry_conformance.backend_checks import CHECKS
from kernelry_conformance.case import Case
from kernelry_conformance.case_files import read_cases
from kernelry_conformance.drawing import draw_case
from kernelry_conformance.draws import DType
from kernelry_conformance.kit import Kit, Recipe, installed_kit


@dataclass(frozen=True)
class Settings:
    """What to run and how. Each field is an option of `kernelry conform`.

    Attributes:
        kernels: The kernels, or checks of the backend, to run; by default all.
        cases: A file or folder of recorded cases, to run in place of the kit's own.
        case: The one case to run, by the name that a failure gives it.
        options: For the backend's factory.
        known_failures: Kernels that are declared to fail. One that passes fails the run.
        fallback: Whether a kernel may be left to the host, or be missing, without failing.
        isolate: Whether the backend runs in worker processes, `jobs` of them.
        timeout: The seconds after which an isolated case counts as hung.
    """

    kernels: Sequence[str] = ()
    cases: Path | str | None = None
    case: str | None = None
    quick: bool = False
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    known_failures: Collection[str] = ()
    fallback: bool = True
    isolate: bool = True
    jobs: int = 1
    timeout: float = 60.0

    def __post_init__(self) -> None:
        if self.seed < 0 or self.jobs < 1 or not self.timeout > 0:
            raise kr.InvalidArgumentError(
                "seed must be at least 0, jobs at least 1 and timeout above 0, "
                f"but they are {self.seed}, {self.jobs} and {self.timeout}"
            )

    def command(self, backend: str, kernel: str, case: str | None = None) -> str:
        """The command line that runs one kernel, or one of its cases, again."""
        words = ["kernelry", "conform", backend, "--kernel", kernel]
        if case is not None:
            words += ["--case", case]
        words += ["--seed", str(self.seed)] if self.cases is None else ["--cases", str(self.cases)]
        for key, value in self.options.items():
            words += ["--option", f"{key}={value}"]
        if not self.fallback:
            words.append("--no-fallback")
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` pairs. A value is a Python literal if it reads as one, and else text."""
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise kr.InvalidArgumentError(
                f"a backend's option is KEY=VALUE, such as limits=minimum, not {pair!r}"
            )
        try:
            options[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            options[key] = text
    return options


class Planned(NamedTuple):
    """A case yet to be made. It is left out on a backend that lacks the dtype that it `needs`."""

    name: str
    make: Callable[[], Case]
    needs: DType | None = None


class Plan:
    """The cases of each kernel and the checks of the backend that a run is to make."""

    def __init__(self, settings: Settings, kit: Kit | None = None) -> None:
        self.settings = settings
        self._kit = installed_kit() if kit is None else kit
        registered = [spec.name for spec in kr.kernel_specs()]
        kernels: dict[str, list[Planned]] = {}
        if settings.cases is None:
            for kernel in sorted(self._kit.recipes):
                kernels[kernel] = list(self._variants(kernel, self._kit.recipes[kernel]))
            checks = [name for name, check in CHECKS.items() if check.quick or not settings.quick]
            self.without_cases = [name for name in registered if not kernels.get(name)]
        else:
            for name, case in read_cases(Path(settings.cases)):
                kernels.setdefault(case.kernel, []).append(Planned(name, partial(_given, case)))
            checks, self.without_cases = [], []
        _require_known(settings.known_failures, [*registered, *kernels, *CHECKS])
        if settings.kernels:
            _require_known(settings.kernels, [*registered, *kernels, *CHECKS])
            checks = [name for name in settings.kernels if name in CHECKS]
            kernels = {
                name: kernels.get(name, []) for name in settings.kernels if name not in CHECKS
            }
            self.without_cases = [name for name, cases in kernels.items() if not cases]
        if settings.case is not None:
            checks = []
            for cases in kernels.values():
                cases[:] = [planned for planned in cases if planned.name == settings.case]
        self.kernels = {name: cases for name, cases in kernels.items() if cases}
        self.checks = checks
        if settings.kernels and self.without_cases and settings.cases is None:
            raise kr.InvalidArgumentError(
                f"the kit has no cases for {', '.join(self.without_cases)}; "
                "add some in the plugin's kernelry_conformance(kit) hook"
            )

    @property
    def names(self) -> list[str]:
        """The kernels, and then the checks."""
        return [*self.kernels, *self.checks]

    def may_fall_back(self, kernel: str) -> bool:
        """Whether no backend is expected to run this kernel itself."""
        recipes = self._kit.recipes.get(kernel, [])
        return any(recipe.options.get("may_fall_back") for recipe in recipes)

    def _variants(self, kernel: str, recipes: Sequence[Recipe]) -> Iterator[Planned]:
        quick = self.settings.quick and self.settings.case is None
        for number, recipe in enumerate(recipes):
            if quick and not recipe.options.get("quick", False) and number > 0:
                continue
            for place, given in enumerate(recipe.dtypes[:1] if quick else recipe.dtypes):
                dtype = as_dtype(given)
                entropy = [self.settings.seed, zlib.crc32(kernel.encode()), number]
                order = 1 if quick or place else 2
                make = partial(_drawn, kernel, recipe, dtype, entropy, order)
                optional = place > 0 or (number > 0 and dtype_name(dtype) in _OPTIONAL_DTYPES)
                yield Planned(f"{number}-{dtype_name(dtype)}", make, dtype if optional else None)


_OPTIONAL_DTYPES = set(Kit.ALL_DTYPES) - {"bool", "int32", "float32", "complex64"}


def _given(case: Case) -> Case:
    return case


def _drawn(kernel: str, recipe: Recipe, dtype: DType, entropy: list[int], order: int) -> Case:
    return draw_case(kernel, recipe, dtype, np.random.default_rng(entropy), order)


def _require_known(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, set(known))
            hint = (
                f"did you mean {' or '.join(close)}?" if close else "`kernelry kernels` lists them"
            )
            raise kr.InvalidArgumentError(f"no kernel is named {name!r}; {hint}")
