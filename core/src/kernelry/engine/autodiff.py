"""Reverse-mode gradients of functions, to any order."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from kernelry import trees
from kernelry.dtypes import is_differentiable
from kernelry.engine.context import changed, get_state
from kernelry.engine.conversion import as_tensor, asarray
from kernelry.engine.dispatch import dispatch
from kernelry.engine.selection import active_device
from kernelry.engine.tape import (
    Pull,
    Source,
    Tape,
    give_tokens,
    missing_pull,
    recomputing_pull,
    zeros,
)
from kernelry.engine.tensor import Tensor, Variable
from kernelry.errors import GradientError


def vjp(
    function: Callable[..., Any], *primals: Any
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`function(*primals)`, and its pullback: from the output's gradient to one for each primal.

    >>> import kernelry as kr
    >>> out, pullback = vjp(kr.multiply, kr.asarray(2.0), kr.asarray(5.0))
    >>> [float(each) for each in pullback(kr.asarray(1.0))]
    [5.0, 2.0]
    """
    watched = _Watched(primals)
    result = watched.tape.run(function, *watched.arguments())
    outputs, structure = _tensors_in(result), trees.flatten(result)[1]
    watched.tape.prune(outputs)
    ends = [(output._token, output.meta) for output in outputs]

    def pullback(dy: Any) -> tuple[Any, ...]:
        given = trees.leaves_like(structure, dy)
        if len(given) != len(ends):
            raise GradientError(f"the function gave {len(ends)} tensors, but dy has {len(given)}")
        seeds = []
        for (token, meta), each in zip(ends, given, strict=True):
            seed = each if isinstance(each, Tensor | None) else asarray(each, dtype=meta.dtype)
            if seed is not None and seed.meta != meta and is_differentiable(meta.dtype):
                raise GradientError(f"dy is {seed.meta}, but the output that it is for is {meta}")
            seeds.append((token, seed))
        return tuple(watched.gradients(seeds, keep=True))

    return result, pullback


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives both `function`'s value and its gradient; see `grad`."""
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if any(not -len(args) <= position < len(args) for position in positions):
            raise GradientError(f"argnums is {argnums}, but there are {len(args)} arguments")
        watched = _Watched(tuple(args[position] for position in positions))
        arguments = list(args)
        for position, argument in zip(positions, watched.arguments(), strict=True):
            arguments[position] = argument
        result = watched.tape.run(function, *arguments, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise GradientError("with has_aux=True, the function must give a (loss, extra) pair")
        value = result[0] if has_aux else result
        if not isinstance(value, Tensor) or value.size != 1 or not is_differentiable(value.dtype):
            given = value.meta if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise GradientError(
                f"the function must give one floating-point number as a tensor, not {given}; "
                "reduce it with kr.sum, use kr.vjp, or pass has_aux=True for a (loss, extra) pair"
            )
        value = value._alias()
        watched.tape.prune([value])
        one = dispatch("Fill", (), {"shape": value.shape, "value": 1, "dtype": value.dtype})
        gradients = watched.gradients([(value._token, one)], keep=False)
        return result, gradients[0] if isinstance(argnums, int) else gradients

    return evaluate


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of a scalar `function` for the arguments `argnums`.

    An argument may be nested lists, tuples and dicts, and its gradient has the same form. A
    Variable in it is differentiated wherever the function uses it, closures included. With
    `has_aux`, the function gives `(loss, extra)` and the result is `(gradient, extra)`.

    >>> float(grad(grad(lambda x: x * x * x))(2.0))
    12.0
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return evaluate


def stop_gradient(tree: Any) -> Any:
    """The same values, through which no gradient flows."""
    with changed(tapes=()):
        return _renewed(tree)[0]


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns `(output, backward)`, to be differentiated by `backward`.

    `backward(dy)` gives a gradient, or None, for each tensor among the positional arguments. What
    it needs from the forward pass, it saves by mentioning it.

    >>> import kernelry as kr
    >>> @custom_gradient
    ... def straight_through(x):
    ...     return kr.round(x), lambda dy: dy
    >>> float(grad(straight_through)(0.3))
    1.0
    """
    name = getattr(function, "__name__", "a custom_gradient function")

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        args = _snapshot(trees.map_leaves(_array_as_tensor, args))
        inputs, (_, structure) = (
            _tensors_in(args),
            trees.flatten(args[0] if len(args) == 1 else args),
        )
        tapes = get_state().tapes
        # Only an outer tape, which differentiates `backward`, needs to know what it saved.
        probe = _Probe(tapes[-1:])
        with changed(tapes=(*tapes[:-1], probe) if tapes else (), scope=None):
            pair = function(*args, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise GradientError(f"{name} must return (output, backward), not {pair!r:.100}")
        result, outputs, arrange = _renewed(pair[0])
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
        saved = _snapshot((args, kwargs))
        probe, log = _Probe(state.tapes), _VariableLog()
        with changed(tapes=(probe,), variables=log):
            returned = function(*args, **kwargs)
            probe.watches(_tensors_in(returned))
        result, outputs, _ = _renewed(returned)

        def recompute() -> list[Tensor]:
            again, keywords = _snapshot(saved)
            if (recorder := get_state().recorder) is not None:
                recorder.round += 1
            tapes = get_state().tapes
            second = _Probe(tapes[-1:])
            with changed(tapes=(second, *tapes), variables=_VariableReplay(log.first_values)):
                outputs = _tensors_in(function(*again, **keywords))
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


class _Watched:
    """Arguments to differentiate for, and the tape that watches them."""

    def __init__(self, primals: tuple[Any, ...]) -> None:
        leaves, self._structure = trees.flatten(primals)
        self._leaves = [None if leaf is None else self._enter(as_tensor(leaf)) for leaf in leaves]
        self._starts = [None if x is None else (x._current()._token, x.meta) for x in self._leaves]
        self.tape = Tape(start[0] for start in self._starts if start)

    def arguments(self) -> tuple[Any, ...]:
        leaves, self._leaves = self._leaves, []
        return tuple(trees.unflatten(self._structure, leaves))

    def gradients(self, seeds: Iterable[tuple[object, Tensor | None]], *, keep: bool) -> Any:
        found = self.tape.backward(seeds, keep=keep)
        leaves = [
            start and (found[start[0]]._alias() if start[0] in found else zeros(start[1]))
            for start in self._starts
        ]
        _adopt([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        return trees.unflatten(self._structure, leaves)

    @staticmethod
    def _enter(tensor: Tensor) -> Tensor:
        if not is_differentiable(tensor.dtype):
            raise GradientError(
                f"cannot differentiate for {tensor.meta}: its dtype has no gradient; "
                "convert it with kr.astype, or leave it out of argnums"
            )
        if isinstance(tensor, Variable):
            return tensor
        _bring_here(tensor)
        # A value of its own, so that other uses of the same tensor count as constants.
        inner = _fresh(tensor)
        give_tokens([inner])
        for tape in get_state().tapes:
            tape.add(
                "an argument", [inner], [Pull(list, [Source(tensor._token, tensor.meta, "x")])]
            )
        return inner


class _Probe(Tape):
    """Keeps nothing, and notes which of the outer tapes' values a function uses."""

    def __init__(self, outer: tuple[Tape, ...]) -> None:
        super().__init__(())
        self._outer = outer
        self.sources: dict[object, Source] = {}

    def tracks(self, token: object) -> bool:
        return any(tape.tracks(token) for tape in self._outer)

    def watches(self, tensors: Iterable[Tensor]) -> bool:
        self._note(Source(tensor._token, tensor._meta, "an input") for tensor in tensors)
        return False

    def add(self, label: str, outputs: Sequence[Tensor], pulls: Iterable[Pull]) -> None:
        self._note(source for pull in pulls for source in pull.sources)

    def _note(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if self.tracks(source.token):
                self.sources[source.token] = source


class _VariableLog:
    """Notes the value that each variable had when a function first touched it."""

    def __init__(self) -> None:
        self._outer = get_state().variables
        self.first_values: dict[Variable, Tensor] = {}

    def read(self, variable: Variable) -> Tensor:
        if self._outer is not None:
            value = self._outer.read(variable)
        else:
            _bring_here(variable)
            value = Tensor(variable._meta, variable._storage, variable._token)
        self.first_values.setdefault(variable, value)
        return value

    def write(self, variable: Variable, value: Tensor) -> None:
        self.read(variable)
        if self._outer is not None:
            self._outer.write(variable, value)
        else:
            variable._bind(value._storage, value._token)


class _VariableReplay:
    """Gives variables their logged values, and keeps assignments to itself."""

    def __init__(self, values: dict[Variable, Tensor]) -> None:
        self._values, self._rest = dict(values), _VariableLog()

    def read(self, variable: Variable) -> Tensor:
        return self._values[variable] if variable in self._values else self._rest.read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        self._values[variable] = value


def _bring_here(tensor: Tensor) -> None:
    """Move a tensor before an alias is taken, which would else make the trip at every call."""
    if get_state().recorder is None and not tensor._is_stand_in():
        device = active_device()
        if device.backend.has_dtype(tensor.dtype):
            tensor._storage_on(device)


def _fresh(tensor: Tensor) -> Tensor:
    recorder = get_state().recorder
    fresh = tensor._alias() if recorder is None else recorder.lift(tensor)
    fresh._token = None
    return fresh


def _array_as_tensor(leaf: Any) -> Any:
    return asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf._alias() for leaf in trees.flatten(tree)[0] if isinstance(leaf, Tensor)]


def _gradients_like(structure: Hashable, returned: Any) -> list[Any]:
    """What a custom `backward` gave, flat. It leaves out the arguments that aren't tensors."""
    return trees.flatten(trees.leaves_like(structure, returned))[0]


def _snapshot(tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: leaf._alias() if type(leaf) is Tensor else leaf, tree)


def _renewed(tree: Any) -> tuple[Any, list[Tensor], Callable[[Sequence[Any]], Any]]:
    """A tree with its tensors as new values; those tensors; and how to put others there."""
    leaves, structure = trees.flatten(tree)
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def arrange(tensors: Sequence[Any]) -> Any:
        filled = list(others)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        return trees.unflatten(structure, filled)

    outputs = [_fresh(leaves[place]) for place in places]
    if get_state().tapes:
        give_tokens(outputs)
    _adopt(outputs)
    return arrange(outputs), outputs, arrange


def _adopt(tensors: list[Tensor]) -> None:
    scope = get_state().scope
    if scope is not None:
        scope.adopt(tensors)
