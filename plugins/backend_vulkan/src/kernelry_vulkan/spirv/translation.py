"""Walks the syntax tree of a program, and emits its instructions. No part of it runs as Python."""

import ast
import contextlib
import functools
import struct
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import kernelry_portable as kp
from kernelry_vulkan.spirv import arithmetic, control, matrices, memory
from kernelry_vulkan.spirv.arithmetic import bitcast, component, operate
from kernelry_vulkan.spirv.module import BOOL, FLOAT32, INT32, NAMES, Module, Type, Value

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "quotient",
    ast.Mod: "remainder",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
    ast.USub: "negate",
    ast.Invert: "not",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_TYPES = {str(of): of for each in NAMES for of in (each, each._replace(lanes=4))}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **arithmetic.FUNCTIONS,
    **memory.FUNCTIONS,
    **matrices.FUNCTIONS,
    "variable": control.variable,
    "assign": control.assign,
}
# The arguments that are taken as they stand: as Python's numbers, or as variables.
_UNREAD = {
    **dict.fromkeys(("literal", "buffer", "scalar", "shared", "assign"), 1),
    **dict.fromkeys(("matrix_zeros", "matrix_sums", "matrix_element"), 2),
    "matrix_a": 3,
    "matrix_load": 4,
}
_MISTAKES = (
    *(TypeError, AttributeError, LookupError, ValueError, ArithmeticError),
    *(RecursionError, struct.error),
)
_FEATURE_OF = {
    **{name: name.lower() for name in ("Int8", "Int16", "Int64", "Float16", "Float64")},
    **dict.fromkeys(("GroupNonUniform", "GroupNonUniformBallot"), "subgroups"),
    "GroupNonUniformShuffle": "subgroups",
    "DotProduct": "dot products",
    "AtomicFloat32AddEXT": "float atomics",
    "CooperativeMatrixKHR": "matrices",
    "BFloat16TypeKHR": "bfloat16",
}

# Python 3.11's parser keeps its depth in a state that threads share.
_parsing = threading.Lock()


def assemble(
    shader: kp.Shader, features: Container[str], float_modes: Iterable[tuple[str, int]]
) -> bytes:
    """Return the SPIR-V of a shader. Each of `float_modes` is a float control and its bits."""
    try:
        with _parsing:
            tree = ast.parse(shader.source)
    except SyntaxError as error:
        raise kp.compile_error(shader, f"source:{error.lineno}:0: {error.msg}") from None
    entries = (f for f in tree.body if isinstance(f, ast.FunctionDef) and f.name == shader.entry)
    if (entry := next(entries, None)) is None:
        raise kp.compile_error(shader, f"it has no `def {shader.entry}():`")
    translator = _Translator(shader)
    try:
        translator.block(entry.body)
    except _MISTAKES as error:
        raise kp.compile_error(shader, f"source:{translator.line}:0: {error}") from error
    for capability in sorted(translator.module.capabilities & _FEATURE_OF.keys()):
        if _FEATURE_OF[capability] not in features:
            raise kp.compile_error(shader, f"the device lacks {capability}")
    return translator.module.finish(shader.group_shape, float_modes)


class _Translator:
    def __init__(self, shader: kp.Shader) -> None:
        self.module = module = Module(
            any(f"{name}(" in shader.source for name in matrices.FUNCTIONS)
        )
        self.line = 0
        counts = len(shader.bindings), len(shader.scalars)
        arguments = memory.Arguments(module, *counts, has_barriers="barrier(" in shader.source)
        self._functions = dict(_FUNCTIONS)
        self._functions |= {
            "buffer": arguments.buffer,
            "scalar": arguments.scalar,
            "literal": self._literal,
        }
        # Mesa folds `x * 0` and `x + 0` whatever the float controls say, so it never sees a zero.
        self._zero = arguments.zero(module)
        self._exits: list[int] = []
        self._names: dict[str, Any] = {
            **_TYPES,
            **_identities(module),
            "true": module.constant(True, BOOL),
            "false": module.constant(False, BOOL),
        }

    def block(self, statements: Sequence[ast.stmt]) -> None:
        with self._scope():
            for statement in statements:
                if self.module.is_open:
                    self.line = statement.lineno
                    self._statement(statement)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Forget, after the block, the names that it defines."""
        count = len(self._names)
        yield
        while len(self._names) > count:
            self._names.popitem()

    def _define(self, name: str, meaning: Any) -> None:
        if name in self._names:
            raise ValueError(f"{name} is defined already; only `assign` changes a `variable`")
        self._names[name] = meaning

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                # A call may declare a variable, whereas naming one reads it.
                is_call = isinstance(value, ast.Call)
                self._define(name, self._unread(value) if is_call else self._value(value))
            case ast.Expr(value):
                self._unread(value)
            case ast.If(ast.Name("true"), body):
                self.block(body)
            case ast.If(test, body, otherwise):
                arms = [functools.partial(self.block, arm) for arm in (body, otherwise) if arm]
                control.branch(self.module, self._value(test), *arms)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [_, _, _] as bounds), body):
                self._loop(name, body, *map(self._value, bounds))
            case ast.Break() if self._exits:
                self.module.end("Branch", self._exits[-1])
            case ast.Return(None):
                self.module.end("Return")
            case ast.Pass():
                pass
            case _:
                raise ValueError("a shader has no such statement")

    def _loop(self, name: str, body: Sequence[ast.stmt], *bounds: Value) -> None:
        module, (start, stop, step) = self.module, bounds
        counter = control.variable(module, start)

        def advance() -> None:
            counter.set(module, operate("add", module, counter.get(module), step))

        with control.loop(module, advance) as merge, self._scope():
            trip = counter.get(module)
            control.leave_unless(module, operate("less", module, trip, stop), merge)
            self._exits.append(merge)
            self._define(name, trip)
            self.block(body)
            self._exits.pop()

    def _value(self, node: ast.expr) -> Any:
        found = self._unread(node)
        kind = type(found)
        if kind is int or kind is float:
            return self._literal(self.module, found, INT32 if kind is int else FLOAT32)
        return found.get(self.module) if kind is control.Variable else found

    def _literal(self, module: Module, number: float, of: Type) -> Value:
        if of.kind == "f" and str(number) == "0.0":
            return arithmetic.cast(module, self._zero, of)
        return module.constant(number, of)

    def _unread(self, node: ast.expr) -> Any:
        module = self.module
        match node:
            case ast.Name(name):
                if name not in self._names:
                    raise ValueError(f"{name} is not defined")
                return self._names[name]
            case ast.Call(ast.Name(name), given, []) if name in self._functions:
                count = _UNREAD.get(name, 0)
                operands = *map(self._unread, given[:count]), *map(self._value, given[count:])
                return self._functions[name](module, *operands)
            case ast.Constant(constant):
                return constant
            case ast.BinOp(ast.BinOp(a, ast.Mult(), b), ast.Add(), c) | ast.BinOp(
                c, ast.Add(), ast.BinOp(a, ast.Mult(), b)
            ):
                return self._multiply_add(*map(self._value, (a, b, c)))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return operate(_OPERATORS[type(op)], module, self._value(a), self._value(b))
            case ast.Attribute(whole, "x" | "y" | "z" | "w" as letter):
                return component(module, self._value(whole), "xyzw".index(letter))
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.UnaryOp(sign, a) if type(sign) in _OPERATORS:
                return operate(_OPERATORS[type(sign)], module, self._value(a))
            case ast.Lambda(ast.arguments(args=[parameter]), body):
                return functools.partial(self._apply, parameter.arg, body)
        raise ValueError(f"a shader has no such expression as {ast.unparse(node)}")

    def _multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        # The language allows this one contraction, which the driver may no longer make itself.
        if a.type.kind == "f":
            return operate("fma", self.module, a, b, c)
        return operate("add", self.module, operate("multiply", self.module, a, b), c)

    def _apply(self, parameter: str, body: ast.expr, given: Value) -> Any:
        with self._scope():
            self._define(parameter, given)
            return self._value(body)


def _identities(module: Module) -> dict[str, Value]:
    """Return `thread`, `group`, which counts through the grid's first two axes, and `copy`."""
    ids, grid = (
        bitcast(module, module.built_in(name, Type("u", 32, 3)), Type("i", 32, 3))
        for name in ("WorkgroupId", "NumWorkgroups")
    )
    x, y, z = (component(module, ids, axis) for axis in range(3))
    row = operate("multiply", module, y, component(module, grid, 0))
    thread = bitcast(module, module.built_in("LocalInvocationIndex"), INT32)
    return {"thread": thread, "group": operate("add", module, row, x), "copy": z}
