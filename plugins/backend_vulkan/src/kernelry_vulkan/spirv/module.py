"""A SPIR-V module of one compute function: its types, constants and instructions."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelry_vulkan.spirv.numbers import (
    BUILT_INS,
    CAPABILITIES,
    DECORATIONS,
    EXECUTION_MODES,
    EXTENDED,
    EXTENSIONS,
    OPCODES,
    Space,
)

MAGIC = 0x07230203
_VERSION = 0x00010500  # The newest that Vulkan 1.2 takes.
_PHYSICAL_ADDRESSING, _GLSL_MODEL, _VULKAN_MODEL, _COMPUTE = 5348, 1, 3, 5
# Each module has these ids.
_FUNCTION, _LIBRARY, _FIRST_BLOCK = 1, 2, 3


class Type(NamedTuple):
    """A number or a vector. Its `kind` is "b", "i", "u" or "f", as in NumPy."""

    kind: str
    bits: int
    lanes: int = 1

    @property
    def scalar(self) -> "Type":
        return Type(self.kind, self.bits)

    def __str__(self) -> str:
        return NAMES[self.scalar] + (f"x{self.lanes}" if self.lanes > 1 else "")


BOOL, INT32, UINT32 = Type("b", 1), Type("i", 32), Type("u", 32)
FLOAT32, BFLOAT16 = Type("f", 32), Type("bf", 16)
NAMES = {
    BOOL: "bool",
    BFLOAT16: "bfloat16",
    **{Type("i", bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{Type("u", bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{Type("f", bits): f"float{bits}" for bits in (16, 32, 64)},
}
_FLOAT_CODES = {16: "<e2x", 32: "<f", 64: "<d"}


class Value(NamedTuple):
    """The result of an instruction."""

    id: int
    type: Type


class Module:
    """Collects the sections of a module, which `finish` joins.

    Attributes:
        has_memory_model: Whether it follows Vulkan's memory model, as matrix instructions must.
        is_open: Whether the current block still lacks its last instruction.
    """

    def __init__(self, has_memory_model: bool) -> None:
        self.has_memory_model = has_memory_model
        self.capabilities = {"Shader", "PhysicalStorageBufferAddresses"}
        self.is_open = True
        self._last_id = _FIRST_BLOCK
        self._annotations: list[int] = []
        self._declarations: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        self._globals: list[int] = []
        self._declared: dict[tuple[object, ...], int] = {}
        self._types: dict[Type, int] = {}
        self._built_ins: dict[str, int] = {}

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def declare(self, op: str, *operands: int, **decorations: int | None) -> int:
        """Return the id of a type. A decoration that takes no number is given None."""
        key = (op, *operands, *decorations.items())
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._declarations += _words(op, self._last_id, *operands)
            self.decorate(self._last_id, **decorations)
        return self._declared[key]

    def block_of(self, member: int, *qualities: str) -> int:
        """Return a new structure in memory that has one member, with these decorations."""
        block = self.new_id()
        self._declarations += _words("TypeStruct", block, member)
        self.decorate(block, Block=None)
        self._annotations += _words("MemberDecorate", block, 0, DECORATIONS["Offset"], 0)
        for quality in qualities:
            self._annotations += _words("MemberDecorate", block, 0, DECORATIONS[quality])
        return block

    def decorate(self, target: int, **decorations: int | None) -> None:
        for name, number in decorations.items():
            numbers = () if number is None else (number,)
            self._annotations += _words("Decorate", target, DECORATIONS[name], *numbers)

    def type_id(self, of: Type) -> int:
        if of not in self._types:
            self._types[of] = self._declare_number(of)
        return self._types[of]

    def _declare_number(self, of: Type) -> int:
        if of.lanes > 1:
            return self.declare("TypeVector", self.type_id(of.scalar), of.lanes)
        if of == BOOL:
            return self.declare("TypeBool")
        if of == BFLOAT16:
            self.capabilities.add("BFloat16TypeKHR")
            return self.declare("TypeFloat", 16, 0)
        if of.bits != 32:
            self.capabilities.add(f"{'Float' if of.kind == 'f' else 'Int'}{of.bits}")
        if of.kind == "f":
            return self.declare("TypeFloat", of.bits)
        return self.declare("TypeInt", of.bits, int(of.kind == "i"))

    def pointer_to(self, space: Space, pointee: int) -> int:
        return self.declare("TypePointer", space, pointee)

    def declare_constant(self, op: str, type_id: int, *words: int) -> int:
        key = (op, type_id, *words)
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._declarations += _words(op, type_id, self._last_id, *words)
        return self._declared[key]

    def constant(self, number: float, of: Type = INT32) -> Value:
        words: Sequence[int] = ()
        if of.kind == "f":
            words = array("I", struct.pack(_FLOAT_CODES[of.bits], number))
        elif of != BOOL:
            words = [int(number) >> shift & 0xFFFFFFFF for shift in range(0, of.bits, 32)]
        op = "Constant" if words else f"Constant{bool(number)}"
        return Value(self.declare_constant(op, self.type_id(of), *words), of)

    def word(self, number: int) -> int:
        """Return the id of a uint32, as scopes and semantics are given."""
        return self.constant(number, UINT32).id

    def variable(self, space: Space, pointee: int) -> int:
        pointer, variable = self.pointer_to(space, pointee), self.new_id()
        if space is Space.FUNCTION:
            self._locals += _words("Variable", pointer, variable, space)
        else:
            self._declarations += _words("Variable", pointer, variable, space)
            self._globals.append(variable)
        return variable

    def built_in(self, name: str, of: Type = UINT32) -> Value:
        if name not in self._built_ins:
            self._built_ins[name] = self.variable(Space.INPUT, self.type_id(of))
            self.decorate(self._built_ins[name], BuiltIn=BUILT_INS[name])
        return self.compute("Load", of, self._built_ins[name])

    def emit(self, op: str, *operands: int) -> None:
        """Add an instruction that has no result."""
        self._code += (len(operands) + 1 << 16 | OPCODES[op], *operands)

    def result(self, op: str, type_id: int, *operands: int) -> int:
        """Add an instruction, and return the id of its result."""
        self._last_id += 1
        self._code += (len(operands) + 3 << 16 | OPCODES[op], type_id, self._last_id, *operands)
        return self._last_id

    def compute(self, op: str, of: Type, *operands: int) -> Value:
        """Add an instruction of the core or of GLSL's library, whose result is a number."""
        if op in EXTENDED:
            op, operands = "ExtInst", (_LIBRARY, EXTENDED[op], *operands)
        return Value(self.result(op, self.type_id(of), *operands), of)

    def start(self, label: int) -> None:
        self.emit("Label", label)
        self.is_open = True

    def end(self, op: str, *operands: int) -> None:
        """End the current block, unless a jump has done so."""
        if self.is_open:
            self.emit(op, *operands)
            self.is_open = False

    def finish(self, group_shape: Sequence[int], modes: Iterable[tuple[str, int]]) -> bytes:
        """Return the module. Each of `modes` is a float control, with the bits that it is for."""
        self.end("Return")
        void = self.declare("TypeVoid")
        signature = self.declare("TypeFunction", void)
        settings = _words("ExecutionMode", _FUNCTION, EXECUTION_MODES["LocalSize"], *group_shape)
        for name, bits in modes:
            self.capabilities.add(name)
            settings += _words("ExecutionMode", _FUNCTION, EXECUTION_MODES[name], bits)
        if self.has_memory_model:
            self.capabilities.add("VulkanMemoryModel")
        words = [MAGIC, _VERSION, 0, self._last_id + 1, 0]
        for name in sorted(self.capabilities):
            words += _words("Capability", CAPABILITIES[name])
        for name in sorted(self.capabilities & EXTENSIONS.keys()):
            words += _words("Extension", *_text(EXTENSIONS[name]))
        model = _VULKAN_MODEL if self.has_memory_model else _GLSL_MODEL
        for section in (
            _words("ExtInstImport", _LIBRARY, *_text("GLSL.std.450")),
            _words("MemoryModel", _PHYSICAL_ADDRESSING, model),
            _words("EntryPoint", _COMPUTE, _FUNCTION, *_text("main"), *self._globals),
            settings,
            self._annotations,
            self._declarations,
            _words("Function", void, _FUNCTION, 0, signature),
            _words("Label", _FIRST_BLOCK),
            self._locals,
            self._code,
            _words("FunctionEnd"),
        ):
            words += section
        return array("I", words).tobytes()


def _words(op: str, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | OPCODES[op], *operands]


def _text(text: str) -> Sequence[int]:
    return array("I", text.encode() + bytes(4 - len(text) % 4))
