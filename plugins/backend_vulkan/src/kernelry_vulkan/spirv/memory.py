"""Arrays, and the instructions that load, store and order their elements."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernelry_vulkan.spirv.arithmetic import bitcast, cast, operate, require, vector
from kernelry_vulkan.spirv.control import leave_unless, loop, variable
from kernelry_vulkan.spirv.module import FLOAT32, INT32, UINT32, Module, Type, Value
from kernelry_vulkan.spirv.numbers import Scope, Space

_ALIGNED, _MAKE_AVAILABLE, _MAKE_VISIBLE, _NOT_PRIVATE = 0x2, 0x8, 0x10, 0x20
_ACQUIRE_AND_RELEASE, _BUFFER_MEMORY, _SHARED_MEMORY = 0x8, 0x40, 0x100
#: How the operands of matrices are moved, whatever their elements are.
SIXTEEN_BYTES = UINT32._replace(lanes=4)


@dataclass(frozen=True)
class Array:
    """A buffer, or a group's shared memory.

    Attributes:
        views: A pointer to it for each type that it can be seen as an array of.
        held: What it is declared as an array of: the elements, vectors of them, or their bits.
        is_exchanged: Whether threads of a group may read what others of them wrote.
    """

    views: Mapping[Type, int]
    space: Space
    element: Type
    held: Type
    is_atomic: bool
    is_exchanged: bool
    is_writable: bool = True


class Arguments:
    """The uniform block of a launch: a 64-bit address for each binding, the scalars, and a zero."""

    def __init__(self, module: Module, bindings: int, scalars: int, has_barriers: bool) -> None:
        self._bindings, self._scalars, self._has_barriers = bindings, scalars, has_barriers
        length = module.word((2 * bindings + scalars) // 4 + 1)
        quads = module.declare(
            "TypeArray", module.type_id(Type("u", 32, 4)), length, ArrayStride=16
        )
        self._block = module.variable(Space.UNIFORM, module.block_of(quads))
        module.decorate(self._block, DescriptorSet=0, Binding=0)

    def _word(self, module: Module, position: Value | int) -> Value:
        if isinstance(position, int):
            path = tuple(map(module.word, divmod(position, 4)))
        else:
            path = _split(module, position)
        pointer = module.pointer_to(Space.UNIFORM, module.type_id(UINT32))
        place = module.result("AccessChain", pointer, self._block, module.word(0), *path)
        return module.compute("Load", UINT32, place)

    def zero(self, module: Module) -> Value:
        return bitcast(module, self._word(module, 2 * self._bindings + self._scalars), FLOAT32)

    def scalar(self, module: Module, position: int, of: Type) -> Value:
        if position not in range(self._scalars):
            raise IndexError(f"the shader declares {self._scalars} scalars")
        return bitcast(module, self._word(module, 2 * self._bindings + position), of)

    def _address(self, module: Module, position: Value | int) -> Value:
        """Return two words, which unlike one number need no 64-bit integers."""
        halves: list[Value] | list[int]
        if isinstance(position, Value):
            low = operate("add", module, position, position)
            halves = [low, operate("add", module, low, module.constant(1))]
        elif position in range(self._bindings):
            halves = [2 * position, 2 * position + 1]
        else:
            raise IndexError(f"the shader declares {self._bindings} bindings")
        return vector(module, *(self._word(module, half) for half in halves))

    def buffer(
        self, module: Module, position: Value | int, element: Type, access: str, layout: str = ""
    ) -> Array:
        if element.bits < 32:
            module.capabilities.add(f"StorageBuffer{element.bits}BitAccess")
        held = _held(element, layout)
        is_exchanged = access == "rw" and self._has_barriers
        qualities = [] if "w" in access else ["NonWritable", "Restrict"]
        qualities += ["Coherent"] if is_exchanged and not module.has_memory_model else []
        address, views = self._address(module, position), {}
        # Each view comes from the address: some drivers get casts between pointers wrong.
        seen_as = [held, element._replace(lanes=4 if layout == "vector" else 1)]
        for of in dict.fromkeys(seen_as + [SIXTEEN_BYTES] * module.has_memory_model):
            stride = of.bits * of.lanes // 8
            run = module.declare("TypeRuntimeArray", module.type_id(of), ArrayStride=stride)
            pointer_type = module.pointer_to(Space.PHYSICAL, module.block_of(run, *qualities))
            views[of] = module.result("Bitcast", pointer_type, address.id)
        is_atomic = layout == "atomic"
        return Array(views, Space.PHYSICAL, element, held, is_atomic, is_exchanged, "w" in access)


def shared(module: Module, size: int, element: Type, layout: str = "plain") -> Array:
    held = _held(element, layout)
    # Matrix instructions need lines that start at multiples of 16 bytes, as only vectors do.
    if layout == "vector" or (layout == "plain" and module.has_memory_model and held.bits == 32):
        held = held._replace(lanes=4)
    run = module.declare("TypeArray", module.type_id(held), module.word(-(-size // held.lanes)))
    views = {held: module.variable(Space.WORKGROUP, run)}
    return Array(views, Space.WORKGROUP, element, held, layout == "atomic", True)


def _held(element: Type, layout: str) -> Type:
    return UINT32 if layout == "atomic" and element.kind == "f" else element


def _split(module: Module, index: Value) -> tuple[int, int]:
    """Return the ids of an index's vector of four, and of its place in that."""
    quad = operate("shift_right", module, index, module.constant(2))
    return quad.id, operate("and", module, index, module.constant(3)).id


def place_of(module: Module, array: Array, index: Value, of: Type) -> int:
    """Return a pointer to the `index`-th element of this type, which may be a vector of four."""
    view = array.views.get(of)
    path: tuple[int, ...] = (require(index, INT32),)
    if view is None and of == array.held.scalar:
        view, path = array.views[array.held], _split(module, index)
    if view is None:
        raise TypeError(f"the layout of this array does not allow an access to {of}")
    if array.space is Space.PHYSICAL:
        path = module.word(0), *path
    pointer = module.pointer_to(array.space, module.type_id(of))
    return module.result("AccessChain", pointer, view, *path)


def access_of(module: Module, array: Array, of: Type, *, writes: bool) -> list[int]:
    """Return the memory operands of a load or a store."""
    mask, operands = 0, []
    if array.space is Space.PHYSICAL:
        mask, operands = _ALIGNED, [min(of.bits * of.lanes // 8, 16)]
    if array.is_exchanged and module.has_memory_model:
        mask |= _NOT_PRIVATE | (_MAKE_AVAILABLE if writes else _MAKE_VISIBLE)
        operands.append(module.word(Scope.WORKGROUP))
    return [mask, *operands] if mask else []


def _atomically(module: Module, array: Array) -> tuple[int, int]:
    """Return the scope and the semantics, which are relaxed, of an atomic instruction."""
    if not array.is_atomic:
        raise TypeError('atomics need an array with the layout "atomic"')
    widest = Scope.QUEUE_FAMILY if module.has_memory_model else Scope.DEVICE
    scope = Scope.WORKGROUP if array.space is Space.WORKGROUP else widest
    return module.word(scope), module.word(0)


def _load(module: Module, array: Array, index: Value, lanes: int = 1) -> Value:
    of = array.held._replace(lanes=lanes)
    place = place_of(module, array, index, of)
    if array.is_atomic:
        bits = module.compute("AtomicLoad", of, place, *_atomically(module, array))
        return bitcast(module, bits, array.element)
    return module.compute("Load", of, place, *access_of(module, array, of, writes=False))


def store(module: Module, array: Array, index: Value, new: Value) -> None:
    """Store an element, or the `index`-th four if given a vector."""
    if not array.is_writable:
        raise TypeError("this buffer is declared only to be read")
    place = place_of(module, array, index, array.held._replace(lanes=new.type.lanes))
    new = cast(module, new, array.element._replace(lanes=new.type.lanes))
    if array.is_atomic:
        bits = bitcast(module, new, array.held)
        module.emit("AtomicStore", place, *_atomically(module, array), bits.id)
    else:
        module.emit("Store", place, new.id, *access_of(module, array, new.type, writes=True))


def _atomic(op: str, module: Module, array: Array, index: Value, operand: Value) -> Value:
    place, of = place_of(module, array, index, array.element), array.element
    if of.kind == "f":
        if op != "Add":
            raise TypeError("the atomic maximum or minimum of floats is written with `update`")
        module.capabilities.add("AtomicFloat32AddEXT")
        instruction = "AtomicFAddEXT"
    else:
        instruction = "AtomicIAdd" if op == "Add" else f"Atomic{'S' if of.kind == 'i' else 'U'}{op}"
    return module.compute(instruction, of, place, *_atomically(module, array), require(operand, of))


def _update(module: Module, array: Array, index: Value, change: Callable[[Value], Value]) -> Value:
    """Replace an element by a function of it, indivisibly, and return what it was."""
    place = place_of(module, array, index, array.held)
    scope, relaxed = _atomically(module, array)
    seen = variable(module, module.compute("AtomicLoad", array.held, place, scope, relaxed))
    with loop(module) as merge:
        old = seen.get(module)
        new = bitcast(module, change(bitcast(module, old, array.element)), array.held)
        leave_unless(module, operate("not_equal", module, new, old), merge)
        operands = place, scope, relaxed, relaxed, new.id, old.id
        found = module.compute("AtomicCompareExchange", array.held, *operands)
        seen.set(module, found)
        leave_unless(module, operate("not_equal", module, found, old), merge)
    return bitcast(module, seen.get(module), array.element)


def _barrier(memory: int, module: Module) -> None:
    group = module.word(Scope.WORKGROUP)
    module.emit("ControlBarrier", group, group, module.word(_ACQUIRE_AND_RELEASE | memory))


FUNCTIONS: dict[str, Callable[..., object]] = {
    "shared": shared,
    "load": _load,
    "load4": functools.partial(_load, lanes=4),
    "store": store,
    **{f"atomic_{op.lower()}": functools.partial(_atomic, op) for op in ("Add", "Max", "Min")},
    "update": _update,
    "shared_barrier": functools.partial(_barrier, _SHARED_MEMORY),
    "barrier": functools.partial(_barrier, _SHARED_MEMORY | _BUFFER_MEMORY),
}
