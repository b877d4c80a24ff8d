"""The decorator that lists a kernel's candidates, and planning with the best of them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import kernelry as kr
from kernelry_portable.language.builder import mistake
from kernelry_portable.planning.plan import Candidate, Plan, candidate
from kernelry_portable.planning.tracing import definition_line

Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE = "_kernelry_candidates"
# Each costs a compilation for each size class, so more is a mistake in a product of lists.
_MOST_CANDIDATES = 1024
# Axes, strides and the like are told apart. Larger numbers count as sizes.
_LARGEST_EXACT = 8


class _Settings(dict[str, Any]):
    def __repr__(self) -> str:
        return ", ".join(f"{name}={_text(each)}" for name, each in self.items())


def tune(
    *candidates: Mapping[str, Any], **options: Iterable[Any]
) -> Callable[[Function], Function]:
    """List the settings that a kernel may run with. The fastest on a device is kept on disk.

    The candidates are the given dicts, each with every combination of the options. A body, and the
    functions `groups=` and `threads=`, ask for a setting as they do for an attribute.

    >>> @tune({"rows": 1}, {"rows": 4}, unroll=[2, 8])
    ... def body(i, x, *, rows, unroll): ...
    """
    if not all(isinstance(each, Mapping) for each in candidates):
        raise kr.InvalidArgumentError(
            "kp.tune takes dicts or lists, as in @kp.tune(block=[16, 32])"
        )
    factors: list[list[Mapping[str, Any]]] = [[*candidates]] if candidates else []
    for name, values in options.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise kr.InvalidArgumentError(f"give kp.tune a list of values: {name}=[{values!r}]")
        factors.append([{name: each} for each in values])
    if not factors or not all(factors):
        raise kr.InvalidArgumentError("kp.tune needs at least one candidate")

    def decorate(function: Function) -> Function:
        combinations = itertools.product(*factors, getattr(function, _ATTRIBUTE, [{}]))
        listed = [
            _Settings(item for part in parts for item in part.items())
            for parts in itertools.islice(combinations, _MOST_CANDIDATES + 1)
        ]
        if len(listed) > _MOST_CANDIDATES:
            raise kr.InvalidArgumentError(f"kp.tune takes at most {_MOST_CANDIDATES:,} candidates")
        setattr(function, _ATTRIBUTE, listed)
        return function

    return decorate


def plan_tuned(
    planner: Callable[..., Any], function: Callable[..., Any], plan: Plan, *arrays: Any
) -> Any:
    """Call `planner(function, plan, *arrays)`, with the best candidate that takes the call."""
    if not (listed := getattr(function, _ATTRIBUTE, None)):
        return planner(function, plan, *arrays)
    call = plan.call
    if clashes := {name for settings in listed for name in settings} & {*call.attrs}:
        problem = f"the setting {min(clashes)!r} has the name of an attribute of {call.kernel}"
        raise mistake(problem, definition_line(function))

    def attempt(onto: Plan, settings: _Settings) -> Any:
        chosen = Candidate(settings, set())
        token = candidate.set(chosen)
        try:
            result = planner(function, onto, *arrays)
        finally:
            candidate.reset(token)
        if unused := chosen.settings.keys() - chosen.taken:
            problem = f"nothing asks for the setting {min(unused)!r}; add it after a `*`"
            raise mistake(problem, definition_line(function))
        return result

    reasons = []
    for settings in plan.rank(_key(function, call), listed, attempt):
        with plan.attempt():
            try:
                return attempt(plan, settings)
            except kr.Declined as reason:
                reasons.append(f"with {settings}, {reason}")
                raise
    more = f"; and so on for {len(reasons) - 3} more" if reasons[3:] else ""
    raise kr.Declined("; ".join(reasons[:3]) + more)


def _text(setting: object) -> str:
    """Return what names a setting in every process, which a function's address does not."""
    if inspect.isfunction(setting):
        return f"{setting.__name__}:{setting.__code__.co_firstlineno}"
    return repr(setting)


def _key(function: Callable[..., Any], call: kr.KernelCall) -> object:
    """Return what calls that share a winner have in common. To edit the body is to tune again."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    metas = (*(meta for _, meta in call.flat_inputs), *call.outputs)
    tensors = [(meta.dtype.name, _class_of(meta.shape)) for meta in metas]
    return call.kernel, code and code.co_code, tensors, _class_of(tuple(call.attrs.values()))


def _class_of(item: object) -> object:
    """Round sizes up to a power of two, and leave out floats, which don't change the work."""
    if isinstance(item, tuple):
        return tuple(map(_class_of, item))
    if isinstance(item, int) and abs(item) > _LARGEST_EXACT:
        return 1 << (abs(item) - 1).bit_length()
    return None if isinstance(item, float) else _text(item)
