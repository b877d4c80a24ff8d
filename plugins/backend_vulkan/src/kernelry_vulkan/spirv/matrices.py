"""Cooperative matrices: a subgroup's fragments, which are loaded from shared memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from kernelry_vulkan.spirv.arithmetic import bitcast, component, operate, vector
from kernelry_vulkan.spirv.control import branch, variable
from kernelry_vulkan.spirv.memory import SIXTEEN_BYTES, Array, access_of, place_of, store
from kernelry_vulkan.spirv.module import BFLOAT16, FLOAT32, UINT32, Module, Type, Value
from kernelry_vulkan.spirv.numbers import Scope, Space

_USES = {"a": 0, "b": 1, "sums": 2}
_ORDERS = {"rows": 0, "columns": 1}


class Matrix(NamedTuple):
    """A variable that holds a fragment."""

    pointer: int
    type_id: int

    def get(self, module: Module) -> int:
        return module.result("Load", self.type_id, self.pointer)


def _declare(module: Module, use: str, element: Type, rows: int, columns: int) -> Matrix:
    module.capabilities.add("CooperativeMatrixKHR")
    if element == BFLOAT16:
        module.capabilities.add("BFloat16CooperativeMatrixKHR")
    numbers = map(module.word, (Scope.SUBGROUP, rows, columns, _USES[use]))
    type_id = module.declare("TypeCooperativeMatrixKHR", module.type_id(element), *numbers)
    return Matrix(module.variable(Space.FUNCTION, type_id), type_id)


def _lines(module: Module, array: Array, index: Value, pitch: Value, order: str) -> list[int]:
    """Return the pointer, the layout and the stride, which counts the array's vectors."""
    first, stride = (operate("shift_right", module, n, module.constant(2)) for n in (index, pitch))
    return [
        place_of(module, array, first, array.element._replace(lanes=4)),
        module.word(_ORDERS[order]),
        stride.id,
    ]


def _zeros(module: Module, rows: int, columns: int) -> Matrix:
    sums = _declare(module, "sums", FLOAT32, rows, columns)
    zero = module.constant(0, FLOAT32).id
    module.emit(
        "Store", sums.pointer, module.declare_constant("ConstantComposite", sums.type_id, zero)
    )
    return sums


def _filled(module: Module, matrix: Matrix, elements: Iterable[Value]) -> Matrix:
    """Set a thread's elements, in an order that only the driver knows."""
    whole = module.declare_constant("Undef", matrix.type_id)
    for position, element in enumerate(elements):
        whole = module.result("CompositeInsert", matrix.type_id, element.id, whole, position)
    module.emit("Store", matrix.pointer, whole)
    return matrix


def _sums(module: Module, rows: int, columns: int, *elements: Value) -> Matrix:
    return _filled(module, _declare(module, "sums", FLOAT32, rows, columns), elements)


def _operand(module: Module, element: Type, rows: int, depth: int, *words: Value) -> Matrix:
    elements: Iterable[Value] = words
    if element.bits == 16:
        pairs = (bitcast(module, word, element._replace(lanes=2)) for word in words)
        elements = (component(module, pair, half) for pair in pairs for half in range(2))
    return _filled(module, _declare(module, "a", element, rows, depth), elements)


def _element(module: Module, sums: Matrix, position: int) -> Value:
    return module.compute("CompositeExtract", FLOAT32, sums.get(module), position)


def _fetch(module: Module, array: Array, index: Value, is_wanted: Value) -> Value:
    """Return 16 bytes from an element on, or zeros. Unlike a select, this waits for no load."""
    fetched = variable(module, vector(module, *[module.constant(0, UINT32)] * 4))

    def load() -> None:
        shift = module.constant((128 // array.element.bits).bit_length() - 1)
        place = place_of(module, array, operate("shift_right", module, index, shift), SIXTEEN_BYTES)
        access = access_of(module, array, SIXTEEN_BYTES, writes=False)
        fetched.set(module, module.compute("Load", SIXTEEN_BYTES, place, *access))

    branch(module, is_wanted, load)
    return fetched.get(module)


def _put(module: Module, array: Array, index: Value, fetched: Value) -> None:
    quad = operate("shift_right", module, index, module.constant(2))
    store(module, array, quad, bitcast(module, fetched, array.held))


def _load(
    module: Module,
    use: str,
    element: Type,
    rows: int,
    columns: int,
    array: Array,
    index: Value,
    pitch: Value,
    order: str,
) -> Matrix:
    matrix = _declare(module, use, element, rows, columns)
    operands = _lines(module, array, index, pitch, order)
    operands += access_of(module, array, array.held, writes=False)
    loaded = module.result("CooperativeMatrixLoadKHR", matrix.type_id, *operands)
    module.emit("Store", matrix.pointer, loaded)
    return matrix


def _multiply(module: Module, sums: Matrix, a: Matrix, b: Matrix) -> None:
    operands = [each.get(module) for each in (a, b, sums)]
    total = module.result("CooperativeMatrixMulAddKHR", sums.type_id, *operands)
    module.emit("Store", sums.pointer, total)


def _store(module: Module, sums: Matrix, array: Array, index: Value, pitch: Value) -> None:
    place, *layout = _lines(module, array, index, pitch, "rows")
    access = access_of(module, array, array.held, writes=True)
    module.emit("CooperativeMatrixStoreKHR", place, sums.get(module), *layout, *access)


FUNCTIONS: dict[str, Callable[..., object]] = {
    "matrix_zeros": _zeros,
    "matrix_sums": _sums,
    "matrix_a": _operand,
    "matrix_element": _element,
    "matrix_fetch": _fetch,
    "matrix_put": _put,
    "matrix_load": _load,
    "matrix_multiply": _multiply,
    "matrix_store": _store,
    "matrix_assign": lambda module, old, new: module.emit("Store", old.pointer, new.get(module)),
}
