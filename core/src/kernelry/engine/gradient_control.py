"""Functions that change what a tape keeps: stopped, custom and recomputed gradients."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from kernelry import trees
from kernelry.engine.aliases import renewed, snapshot, tensors_in
from kernelry.engine.context import changed, get_state
from kernelry.engine.conversion import asarray
from kernelry.engine.tape import Pull, Source, Tape, missing_pull, recomputing_pull
from kernelry.engine.tensor import Tensor
from kernelry.engine.variable_views import VariableLog, VariableReplay
from kernelry.errors import GradientError


def stop_gradient(tree: Any) -> Any:
    """The same values, through which no gradient flows."""
    with changed(tapes=()):
        return renewed(tree)[0]


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns `(output, backward)`, to be differentiated by `backward`.

    `backward(dy)` gives a gradient, or None, for each tensor among the positional arguments. What
    it needs from the forward pass, it saves by mentioning it.

    >>> import kernelry as kr
    >>> @custom_gradient
    ... def straight_through(x):
    ...     return kr.round(x), lambda dy: dy
    >>> float(kr.grad(straight_through)(0.3))
    1.0
    """
    name = getattr(function, "__name__", "a custom_gradient function")

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        args = snapshot(trees.map_leaves(_array_as_tensor, args))
        inputs = tensors_in(args)
        _, structure = trees.flatten(args[0] if len(args) == 1 else args)
        tapes = get_state().tapes
        # Only an outer tape, which differentiates `backward`, needs to know what it saved.
        probe = _Probe(tapes[-1:])
        with changed(tapes=(*tapes[:-1], probe) if tapes else (), scope=None):
            pair = function(*args, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise GradientError(f"{name} must return (output, backward), not {pair!r:.100}")
        result, outputs, arrange = renewed(pair[0])
        backward = pair[1]
        sources = [Source(x._token, x.meta, f"argument {n}") for n, x in enumerate(inputs)]
        pull = Pull(lambda dys: _gradients_like(structure, backward(arrange(dys))), sources)
        given = {source.token for source in sources}
        others = [source for token, source in probe.sources.items() if token not in given]
        problem = f"{name} uses a watched tensor that is not a positional argument; pass it as one"
        for tape in tapes:
            tape.add(name, outputs, [pull, missing_pull(problem, others)])
        return result

    return evaluate


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that gradients recompute its insides rather than keep them.

    The second run sees variables, random state included, as the first did, and changes none.
    """
    name = getattr(function, "__name__", "a checkpoint")

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        state = get_state()
        if not state.tapes:
            return function(*args, **kwargs)
        saved = snapshot((args, kwargs))
        probe, log = _Probe(state.tapes), VariableLog()
        with changed(tapes=(probe,), variables=log):
            returned = function(*args, **kwargs)
            probe.watches(tensors_in(returned))
        result, outputs, _ = renewed(returned)

        def recompute() -> list[Tensor]:
            again, keywords = snapshot(saved)
            if (recorder := get_state().recorder) is not None:
                recorder.round += 1
            tapes = get_state().tapes
            second = _Probe(tapes[-1:])
            with changed(tapes=(second, *tapes), variables=VariableReplay(log.first_values)):
                outputs = tensors_in(function(*again, **keywords))
            second.watches(outputs)
            if any(second.tracks(token) and token not in second.sources for token in probe.sources):
                raise GradientError(
                    f"{name} used other tensors when it was run again: something that it closes "
                    "over, such as a loop's variable, has changed; pass that as an argument"
                )
            return outputs

        for tape in state.tapes:
            wanted = [source for source in probe.sources.values() if tape.tracks(source.token)]
            tape.add(name, outputs, [recomputing_pull(recompute, wanted)])
        return result

    return evaluate


class _Probe(Tape):
    """Keeps nothing, and notes which of the outer tapes' values a function uses."""

    def __init__(self, outer: tuple[Tape, ...]) -> None:
        super().__init__(())
        self._outer = outer
        self.sources: dict[object, Source] = {}

    def tracks(self, token: object) -> bool:
        return any(tape.tracks(token) for tape in self._outer)

    def watches(self, tensors: Sequence[Tensor]) -> bool:
        self._note(Source(tensor._token, tensor._meta, "an input") for tensor in tensors)
        return False

    def add(self, label: str, outputs: Sequence[Tensor], pulls: Sequence[Pull]) -> None:
        self._note(source for pull in pulls for source in pull.sources)

    def _note(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if self.tracks(source.token):
                self.sources[source.token] = source


def _array_as_tensor(leaf: Any) -> Any:
    return asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _gradients_like(structure: Hashable, returned: Any) -> list[Any]:
    """What a custom `backward` gave, flat. It leaves out the arguments that aren't tensors."""
    return trees.flatten(trees.leaves_like(structure, returned))[0]
