"""Variables, branches and loops, in the structured form that SPIR-V asks for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelry_vulkan.spirv.arithmetic import require
from kernelry_vulkan.spirv.module import BOOL, Module, Type, Value
from kernelry_vulkan.spirv.numbers import Space

_DONT_UNROLL = 0x2


class Variable(NamedTuple):
    """A thread's own number, which can change."""

    pointer: int
    type: Type

    def get(self, module: Module) -> Value:
        return module.compute("Load", self.type, self.pointer)

    def set(self, module: Module, new: Value) -> None:
        module.emit("Store", self.pointer, require(new, self.type))


def variable(module: Module, initial: Value) -> Variable:
    made = Variable(module.variable(Space.FUNCTION, module.type_id(initial.type)), initial.type)
    made.set(module, initial)
    return made


def assign(module: Module, target: Variable, new: Value) -> None:
    target.set(module, new)


def branch(module: Module, condition: Value, *arms: Callable[[], object]) -> None:
    """Emit one arm, or two."""
    labels, merge = [module.new_id() for _ in arms], module.new_id()
    module.emit("SelectionMerge", merge, 0)
    module.end("BranchConditional", require(condition, BOOL), *[*labels, merge][:2])
    for label, arm in zip(labels, arms, strict=True):
        module.start(label)
        arm()
        module.end("Branch", merge)
    module.start(merge)


@contextlib.contextmanager
def loop(module: Module, advance: Callable[[], object] = lambda: None) -> Iterator[int]:
    """Repeat the block, with `advance` after each trip. It is given the label that leaves it."""
    header, body, onward, merge = (module.new_id() for _ in range(4))
    module.end("Branch", header)
    module.start(header)
    # A trip of matrix instructions is long already. NVIDIA's compiler would repeat it eight times.
    module.emit("LoopMerge", merge, onward, _DONT_UNROLL if module.has_memory_model else 0)
    module.end("Branch", body)
    module.start(body)
    yield merge
    module.end("Branch", onward)
    module.start(onward)
    advance()
    module.end("Branch", header)
    module.start(merge)


def leave_unless(module: Module, condition: Value, merge: int) -> None:
    """Leave a loop from its own level."""
    rest = module.new_id()
    module.end("BranchConditional", require(condition, BOOL), rest, merge)
    module.start(rest)
