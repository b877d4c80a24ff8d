"""Traced values and their operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from kernelry_portable.language import arithmetic, integers
from kernelry_portable.language.builder import current, mistake
from kernelry_portable.language.formats import Format, find_format, format_of
from kernelry_portable.language.ir import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    INT32,
    PARTS,
    RANGES,
    UINT32,
    VALUE_NAMES,
    DType,
    Node,
)

_NUMBERS = (int, float, complex, np.number, np.bool_)
_KIND_NAMES = {"b": "bool", "i": "int32", "u": "uint32", "f": "float32", "c": "complex64"}


def _operator(
    symbol: str, kinds: str, build: Callable[[Node, Node], Node], *, swap: bool = False
) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = unify(symbol, kinds, self, other)
        return spread(build(b, a) if swap else build(a, b), a, b)

    return method


def _both_ways(
    symbol: str, kinds: str, build: Callable[[Node, Node], Node]
) -> tuple[Callable[[Value, Operand], Value], Callable[[Value, Operand], Value]]:
    return _operator(symbol, kinds, build), _operator(symbol, kinds, build, swap=True)


class Value:
    """A bool, or a number of 32 bits or more, that exists only when the kernel runs."""

    __slots__ = ("_node",)
    # Makes NumPy scalars on the left of an operator defer to this class.
    __array_ufunc__ = None

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def node(self) -> Node:
        """The IR node that holds the value now."""
        return self._node

    @property
    def dtype(self) -> DType:
        assert self._node.dtype is not None
        return self._node.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def real(self) -> Value:
        """The real part."""
        return Value(arithmetic.split(self.node)[0] if self.dtype in PARTS else self.node)

    @property
    def imag(self) -> Value:
        """The imaginary part, which is zero unless the value is complex."""
        is_complex = self.dtype in PARTS
        part = arithmetic.split(self.node)[1] if is_complex else as_node(0, self.dtype)
        return spread(part, self._node)

    def astype(self, dtype: DTypeLike) -> Value:
        """Return the value that storing this in a tensor of `dtype` and loading it would give."""
        target = tensor_dtype(dtype)
        if target in VALUE_NAMES:
            return Value(arithmetic.convert(self.node, target))
        return LIBRARY["narrow"](Value(self.node), target)

    def bitcast(self, dtype: DTypeLike) -> Value:
        """Return the same 32 or 64 bits as an integer or a float.

        For a dtype of 8 or 16 bits, return the element that the low bits of this integer stand for.
        """
        target = tensor_dtype(dtype)
        if target not in VALUE_NAMES and target.itemsize < 4 and not self.is_float:
            return LIBRARY["from_bits"](self, target)
        are_real = {self.dtype.kind, target.kind} <= {*"iuf"} and target in VALUE_NAMES
        if not are_real or target.itemsize != self.dtype.itemsize:
            raise mistake(
                f"cannot bitcast {self.dtype} to {target}; both must have 32 bits, or both 64."
                " For the bits of a shorter float, use .bits(kp.float16)"
            )
        return Value(arithmetic.bitcast(self.node, target))

    def bits(self, dtype: DTypeLike) -> Value:
        """Return, in a uint32, the 8 or 16 bits that a tensor of `dtype` would hold for this."""
        return LIBRARY["to_bits"](self, tensor_dtype(dtype))

    __add__, __radd__ = _both_ways("+", "iufc", arithmetic.add)
    __sub__, __rsub__ = _both_ways("-", "iufc", arithmetic.subtract)
    __mul__, __rmul__ = _both_ways("*", "iufc", arithmetic.multiply)
    __truediv__, __rtruediv__ = _both_ways("/", "fc", arithmetic.divide)
    __and__, __rand__ = _both_ways("&", "biu", arithmetic.bitwise_and)
    __or__, __ror__ = _both_ways("|", "biu", arithmetic.bitwise_or)
    __xor__, __rxor__ = _both_ways("^", "biu", arithmetic.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways("<<", "iu", arithmetic.shift_left)
    __rshift__, __rrshift__ = _both_ways(">>", "iu", arithmetic.shift_right)
    __lt__, __gt__ = _both_ways("<", "biuf", arithmetic.less)
    __le__, __ge__ = _both_ways("<=", "biuf", arithmetic.less_equal)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        a, b = unify("==", "biufc", self, other)
        return spread(arithmetic.equal(a, b), a, b)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Value:
        return Value(arithmetic.negate(*unify("-", "iufc", self)))

    def __pos__(self) -> Value:
        return Value(self.node)

    def __invert__(self) -> Value:
        return Value(arithmetic.invert(*unify("~", "biu", self)))

    def __abs__(self) -> Value:
        return LIBRARY["abs"](self)

    def __pow__(self, other: Operand) -> Value:
        return LIBRARY["power"](self, other)

    def __rpow__(self, other: Operand) -> Value:
        return LIBRARY["power"](other, self)

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        a, b = unify("//", "iuf", self, other)
        if self.is_float:
            return LIBRARY["floor_divide"](self, other), LIBRARY["mod"](self, other)
        quotient, remainder = arithmetic.divide_integers(a, b)
        return spread(quotient, a, b), spread(remainder, a, b)

    def __floordiv__(self, other: Operand) -> Value:
        return divmod(self, other)[0]

    def __mod__(self, other: Operand) -> Value:
        return divmod(self, other)[1]

    def __rfloordiv__(self, other: Operand) -> Value:
        return value(other, self.dtype) // self

    def __rmod__(self, other: Operand) -> Value:
        return value(other, self.dtype) % self

    def __bool__(self) -> NoReturn:
        raise mistake(
            "Python cannot branch on a traced value (if, and, or, not, min, max, a < b < c); use"
            " kp.where, kp.when, the operators & | ~, kp.minimum or kp.maximum"
        )

    def __index__(self) -> NoReturn:
        raise mistake(
            "a traced value is not a Python number; use kp.range for a loop, .astype for a"
            " conversion and the kp functions for math"
        )

    __float__ = __index__

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"


Operand: TypeAlias = Value | int | float

#: The math library by name, which its modules fill. They build on this one.
LIBRARY: dict[str, Callable[..., Value]] = {}


def spread(node: Node, *operands: Node) -> Value:
    """Return the result of an operation, which is a tile if one of its operands is."""
    return Value(current().spread(node, *operands))


def source_of(traced: Value) -> Node:
    """Return the node that a value stands for; a variable is not read."""
    return traced._node


def tensor_dtype(dtype: DTypeLike) -> DType:
    """Return a dtype that has a format. `float` stands for what Python's floats become."""
    result = current().real if dtype is float else np.dtype(dtype)
    if find_format(result) is None:
        raise mistake(f"the kernel language has no {result}; add it with kp.register_format")
    return result


def make_complex(real: Operand, imag: Operand) -> Value:
    """Return the complex value with these parts."""
    first, second = unify("complex", "f", real, imag)
    return Value(
        arithmetic.join(first, second, COMPLEX64 if first.dtype == FLOAT32 else COMPLEX128)
    )


def words(x: Value) -> tuple[Value, Value]:
    """Return the low and the high uint32 of a value of 64 bits."""
    low, high = arithmetic.split(x.node)
    return Value(low), Value(high)


def from_words(low: Value, high: Value, *, dtype: DType) -> Value:
    return Value(arithmetic.join(low.node, high.node, dtype))


def on_values(function: Callable[..., Value]) -> Callable[..., Node]:
    """Make an entry of `ON_PAIRS` from a function of values."""
    return lambda _, *nodes: function(*map(Value, nodes)).node


def decode(form: Format, codes: Sequence[Value]) -> Value:
    """Decode an element, and remember its codes, so that a copy keeps its very bits."""
    with current().precision(FLOAT32):
        element = Value(as_node(form.decode(*codes), form.value_dtype))
    current().codes[form, element.node] = tuple(codes)
    return element


def encode(form: Format, element: Value) -> tuple[Value, ...]:
    with current().precision(FLOAT32):
        codes = current().codes.get((form, element.node)) or form.encode(element)
    return tuple(value(code, UINT32) for code in (codes if isinstance(codes, tuple) else [codes]))


def value(number: Operand, dtype: DTypeLike | None = None) -> Value:
    """Return `number` as a traced value: by default a bool, an int32 or a float32.

    A traced value must have the dtype already; a variable gives a snapshot.
    """
    target = None if dtype is None else format_of(tensor_dtype(dtype)).value_dtype
    return Value(as_node(number, target))


def as_node(operand: Any, dtype: DType | None) -> Node:
    """Return the node of a traced value of `dtype`, or of a number that fits it."""
    if isinstance(operand, Value):
        if dtype is not None and operand.dtype != dtype:
            raise mistake(
                f"expected a {dtype} value but got {operand.dtype}; convert it with"
                f" .astype(kp.{dtype})"
            )
        return operand.node
    if type(operand) is int and dtype is INT32 and abs(operand) < 2**31:  # By far the commonest.
        return integers.constant(operand)
    if not isinstance(operand, _NUMBERS):
        hint = "; index it first, as in x[i]" if hasattr(operand, "shape") else ""
        raise mistake(f"expected a traced value or a number but got {type(operand).__name__}{hint}")
    if dtype is None:
        dtype = _natural_dtype(operand)
    if dtype.kind == "c":
        is_complex = isinstance(operand, complex | np.complexfloating)
        real, imaginary = (operand.real, operand.imag) if is_complex else (operand, 0)
        return arithmetic.join(as_node(real, PARTS[dtype]), as_node(imaginary, PARTS[dtype]), dtype)
    if isinstance(operand, complex | np.complexfloating):
        raise mistake(f"{operand} does not fit {dtype}; convert the value with .astype")
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            number: Any = float(dtype.type(operand))
    elif not math.isfinite(operand) or operand != int(operand):
        raise mistake(f"{operand} does not fit {dtype}; convert the value with .astype(kp.float32)")
    elif dtype == BOOL:
        number = bool(operand)
    else:
        number = int(operand)
        if not RANGES[dtype][0] <= number <= RANGES[dtype][1]:
            raise mistake(f"{operand} does not fit {dtype}")
    builder = current()
    origin = None if builder.specialize or dtype == BOOL else getattr(operand, "origin", None)
    if origin is None:
        return builder.constant(number, dtype)
    return arithmetic.argument(number, dtype, origin)


def unify(what: str, kinds: str, *operands: Any) -> list[Node]:
    """Return the operands as nodes of one dtype, which must be of one of NumPy's `kinds`."""
    for operand in operands:
        if isinstance(operand, Value):
            dtype = operand.dtype
            break
    else:
        naturals = {_natural_dtype(operand) for operand in operands}
        naturals |= {current().real} if kinds[0] == "f" else set()
        dtype = max(naturals, key=lambda natural: "bifc".index(natural.kind))
    if dtype.kind not in kinds:
        allowed = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        raise mistake(f"{what} takes {allowed} but got {dtype}; convert it with .astype")
    return [as_node(operand, dtype) for operand in operands]


def _natural_dtype(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return BOOL
    if isinstance(number, complex | np.complexfloating):
        return COMPLEX64 if current().real == FLOAT32 else COMPLEX128
    return INT32 if isinstance(number, int | np.integer) else current().real
