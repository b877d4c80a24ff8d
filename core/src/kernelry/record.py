"""A recorded function: the kernel calls that `kr.jit` hands to a backend to compile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kernelry.call import KernelCall, KernelFunc
from kernelry.meta import Meta


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One kernel call. Values are numbers, and each is written by one step.

    Attributes:
        inputs: A value for each of `call.flat_inputs`.
        kernel_func: The kernel chosen for the call; None in a record made for no backend.
        run: That kernel bound to the call: takes one buffer for each of `inputs`.
    """

    call: KernelCall
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kernel_func: KernelFunc | None = None
    run: Callable[..., Any] | None = None

    @property
    def donations(self) -> list[tuple[int, int]]:
        """Each input value that the kernel may overwrite, with the output that it becomes."""
        donates = self.call.spec.donates
        if not donates:
            return []
        names = [name for name, _ in self.call.flat_inputs]
        return [
            (value, self.outputs[donates[name] + position - names.index(name)])
            for position, (name, value) in enumerate(zip(names, self.inputs, strict=True))
            if name in donates
        ]


@dataclass(frozen=True, eq=False)
class CustomGradient:
    """Values whose gradient is not that of the steps which made them.

    Attributes:
        backward: From a tensor for each of the record's values, and a gradient for each of
            `outputs`, to one for each of `inputs`. None where the gradient is stopped.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    backward: Callable[[Mapping[int, Any], list[Any]], Sequence[Any]] | None


@dataclass(frozen=True, eq=False)
class Record:
    """Steps in the order they run, from `inputs` to `outputs`.

    A record given to `Backend.compile` has no dead or repeated step, no composite and nothing
    that runs on the host. Whatever a step may overwrite is dead after that step, with its views,
    and is either computed in the record or listed in `donated`; where that needed a copy, the
    copy is a step whose `kernel_func` is None. A kernel that returns an input's buffer without
    being a view is the backend's to allow for.

    Attributes:
        metas: The Meta of each value.
        constants: Those inputs that never change and are known on the host.
        donated: Those inputs whose buffers may be overwritten and returned.
        gradients: Where a traced function used `stop_gradient` or `custom_gradient`.
        eager: Whether it is one of an eager program's many operations, and not a model's whole
            step. Others like it will come for other sizes, and it should hold no memory.
    """

    metas: Sequence[Meta]
    inputs: tuple[int, ...]
    steps: Sequence[Step]
    outputs: tuple[int, ...]
    constants: Mapping[int, np.ndarray[Any, Any]]
    donated: frozenset[int] = frozenset()
    gradients: Sequence[CustomGradient] = ()
    eager: bool = False


class Program(Protocol):
    """A record that a backend compiled. It may be called from several threads."""

    def __call__(self, buffers: Sequence[Any]) -> Sequence[Any]:
        """Take a buffer for each input; give for each output a new buffer or an input's."""

    def close(self) -> None:
        """Release what the program holds. Not called once its backend is closed."""
