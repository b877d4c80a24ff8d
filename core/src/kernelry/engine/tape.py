"""The tape: what each call needs for its gradient, and the backward walk over it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import kernelry
from kernelry.dtypes import is_differentiable
from kernelry.engine.context import changed, get_state
from kernelry.engine.tensor import Tensor
from kernelry.errors import GradientError
from kernelry.meta import Meta


class Source(NamedTuple):
    """A value that a gradient is wanted for, and its name in messages."""

    token: object
    meta: Meta
    name: str


class Pull(NamedTuple):
    """A function from the outputs' gradients to a gradient, or None, for each of `sources`.

    An output that has no gradient is given zeros, or None if the function `takes_none`.
    """

    function: Callable[[list[Tensor | None]], Sequence[Any]]
    sources: list[Source]
    takes_none: bool = False


class _Entry(NamedTuple):
    label: str
    outputs: list[tuple[object, Meta]]
    pulls: list[Pull]


class Tape:
    """The calls that depend on the watched values. Holds tensors only inside closures."""

    def __init__(self, tokens: Iterable[object]) -> None:
        self._tracked = set(tokens)
        self._entries: list[_Entry] = []

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function with this tape recording."""
        with changed(tapes=(*get_state().tapes, self)):
            return function(*args, **kwargs)

    def watch(self, token: object) -> None:
        """Watch one more value."""
        self._tracked.add(token)

    def watches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any of these tensors depends on a watched value."""
        return not self._tracked.isdisjoint([tensor._token for tensor in tensors])

    def tracks(self, token: object) -> bool:
        """Whether a value is watched, or depends on one that is."""
        return token in self._tracked

    def add(self, label: str, outputs: Sequence[Tensor], pulls: Sequence[Pull]) -> None:
        """Keep those pulls that lead to watched values. `outputs` were given their tokens."""
        wanted = [pull for pull in pulls if any(self.tracks(s.token) for s in pull.sources)]
        if wanted:
            self._tracked.update(each._token for each in outputs if each._token is not None)
            self._entries.append(_Entry(label, [(o._token, o._meta) for o in outputs], wanted))

    def prune(self, outputs: Iterable[Tensor]) -> None:
        """Let go of every call that `outputs` don't depend on."""
        needed, kept = {output._token for output in outputs}, []
        for entry in reversed(self._entries):
            if any(token is not None and token in needed for token, _ in entry.outputs):
                needed.update(source.token for pull in entry.pulls for source in pull.sources)
                kept.append(entry)
        self._entries = kept[::-1]

    def backward(
        self, seeds: Iterable[tuple[object, Tensor | None]], *, keep: bool = False
    ) -> dict[object, Tensor]:
        """The gradient of each watched token. Unless `keep`, the tape empties as it goes."""
        entries = list(self._entries) if keep else self._entries
        gradients: dict[object, Tensor] = {}
        for token, seed in seeds:
            self._accumulate(gradients, token, seed)
        while entries:
            self._pull_back(entries.pop(), gradients)
        return gradients

    def _pull_back(self, entry: _Entry, gradients: dict[object, Tensor]) -> None:
        given = [gradients.pop(token, None) for token, _ in entry.outputs]
        if all(each is None for each in given):
            return
        fill = not all(pull.takes_none for pull in entry.pulls)
        dys = [
            zeros(meta) if fill and dy is None and token is not None else dy
            for dy, (token, meta) in zip(given, entry.outputs, strict=True)
        ]
        for pull in entry.pulls:
            try:
                results = pull.function(dys)
            except Exception as error:
                error.add_note(f"raised in the gradient of {entry.label}")
                raise
            if not isinstance(results, tuple | list) or len(results) != len(pull.sources):
                raise GradientError(
                    f"the gradient of {entry.label} must give one value for each of "
                    f"{[source.name for source in pull.sources]}, but gave {results!r:.100}"
                )
            for source, result in zip(pull.sources, results, strict=True):
                if result is not None and self.tracks(source.token):
                    _check(entry.label, source, result)
                    self._accumulate(gradients, source.token, result)

    def _accumulate(
        self, gradients: dict[object, Tensor], token: object, new: Tensor | None
    ) -> None:
        if new is not None and self.tracks(token):
            old = gradients.get(token)
            gradients[token] = new._alias() if old is None else old + new


def give_tokens(outputs: Sequence[Tensor]) -> bool:
    """Make each differentiable output a new value to the tapes; say whether there was one."""
    for output in outputs:
        output._token = object() if is_differentiable(output.dtype) else None
    return any(output._token is not None for output in outputs)


def zeros(meta: Meta) -> Tensor:
    """The gradient of a value that nothing depends on."""
    return kernelry.zeros(meta.shape, dtype=meta.dtype)


def recomputing_pull(function: Callable[[], Sequence[Tensor]], sources: list[Source]) -> Pull:
    """A pull that calls `function` again on a tape of its own, rather than keep its insides."""
    distinct = list({source.token: source for source in sources}.values())

    def pull(dys: list[Tensor | None]) -> list[Tensor | None]:
        tape = Tape(source.token for source in distinct)
        tokens = [output._token for output in tape.run(function)]
        gradients = tape.backward(zip(tokens, dys, strict=True))
        return [gradients.get(source.token) for source in distinct]

    return Pull(pull, distinct, takes_none=True)


def missing_pull(problem: str, sources: list[Source]) -> Pull:
    """A pull that raises, should a wanted gradient turn out to lead through it."""

    def refuse(dys: list[Tensor | None]) -> Sequence[Any]:
        raise GradientError(f"{problem}, or cut the path with kr.stop_gradient")

    return Pull(refuse, sources)


def _check(label: str, source: Source, gradient: Any) -> None:
    given = gradient.meta if isinstance(gradient, Tensor) else f"a {type(gradient).__name__}"
    if given != source.meta:
        raise GradientError(
            f"the gradient of {label} for {source.name} is {given}, but that input is {source.meta}"
        )
