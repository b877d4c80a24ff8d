"""The instructions for operations on values."""

import functools
from collections.abc import Callable

from kernelry_vulkan.spirv.module import BOOL, FLOAT32, INT32, UINT32, Module, Type, Value
from kernelry_vulkan.spirv.numbers import Scope

# For each operation, its instruction on floats, signed and unsigned integers, and bools.
_INSTRUCTIONS = {
    "add": "FAdd IAdd IAdd -",
    "subtract": "FSub ISub ISub -",
    "multiply": "FMul IMul IMul -",
    "divide": "FDiv - - -",
    "negate": "FNegate SNegate SNegate -",
    "quotient": "- - UDiv -",
    "remainder": "- - UMod -",
    "less": "FOrdLessThan SLessThan ULessThan -",
    "less_equal": "FOrdLessThanEqual SLessThanEqual ULessThanEqual -",
    "equal": "FOrdEqual IEqual IEqual LogicalEqual",
    "not_equal": "FUnordNotEqual INotEqual INotEqual LogicalNotEqual",
    "and": "- BitwiseAnd BitwiseAnd LogicalAnd",
    "or": "- BitwiseOr BitwiseOr LogicalOr",
    "xor": "- BitwiseXor BitwiseXor LogicalNotEqual",
    "not": "- Not Not LogicalNot",
    "shift_left": "- ShiftLeftLogical ShiftLeftLogical -",
    "shift_right": "- ShiftRightArithmetic ShiftRightLogical -",
    "min": "FMin SMin UMin -",
    "max": "FMax SMax UMax -",
    "fma": "Fma - - -",
    "fabs": "FAbs - - -",
    "floor": "Floor - - -",
    "ceil": "Ceil - - -",
    "trunc": "Trunc - - -",
    "rint": "RoundEven - - -",
    "sqrt": "Sqrt - - -",
    "rsqrt": "InverseSqrt - - -",
    "exp": "Exp - - -",
    "exp2": "Exp2 - - -",
}
_BY_KIND = {
    (op, kind): instruction
    for op, row in _INSTRUCTIONS.items()
    for kind, instruction in zip("fiub", row.split(), strict=True)
    if instruction != "-"
}
_COUNTS = {
    **dict.fromkeys(("negate", "not", "fabs", "floor", "ceil", "trunc", "rint"), 1),
    **dict.fromkeys(("sqrt", "rsqrt", "exp", "exp2"), 1),
    "fma": 3,
}
_COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
_ROUNDED = frozenset({"FAdd", "FSub", "FMul", "FDiv", "FNegate", "Fma"})
_CONVERSIONS = {
    ("f", "f"): "FConvert",
    ("f", "i"): "ConvertFToS",
    ("f", "u"): "ConvertFToU",
    ("i", "f"): "ConvertSToF",
    ("u", "f"): "ConvertUToF",
    ("i", "i"): "SConvert",
    ("u", "u"): "UConvert",
}
_TWO_WORDS = Type("u", 32, 2)
_PACKED_BYTES = 0


def require(value: Value, wanted: Type) -> int:
    """Return the id of a value of the right type. Drivers do not check, and may crash."""
    if value.type != wanted:
        raise TypeError(f"expected {wanted}, not {value.type}")
    return value.id


def operate(op: str, module: Module, *operands: Value, is_exact: bool = True) -> Value:
    """Apply an operation to values of one type. Unless exact, the driver may regroup it."""
    of = operands[0].type
    if of.kind == "i" and op in ("quotient", "remainder"):  # These see nothing negative.
        unsigned = [bitcast(module, each, of._replace(kind="u")) for each in operands]
        return bitcast(module, operate(op, module, *unsigned), of)
    instruction = _BY_KIND.get((op, of.kind))
    if instruction is None or len(operands) != _COUNTS.get(op, 2):
        raise TypeError(f"there is no {op} of {', '.join(str(each.type) for each in operands)}")
    if op.startswith("shift") and operands[1].type.kind in "iu":
        ids = [each.id for each in operands]
    else:
        ids = [require(each, of) for each in operands]
    result = module.compute(instruction, BOOL if op in _COMPARISONS else of, *ids)
    if is_exact and instruction in _ROUNDED:
        module.decorate(result.id, NoContraction=None)
    return result


def select(module: Module, condition: Value, a: Value, b: Value) -> Value:
    return module.compute("Select", a.type, require(condition, BOOL), a.id, require(b, a.type))


def bitcast(module: Module, x: Value, to: Type) -> Value:
    if x.type.bits * x.type.lanes != to.bits * to.lanes:
        raise TypeError(f"{x.type} and {to} differ in size")
    return x if x.type == to else module.compute("Bitcast", to, x.id)


def cast(module: Module, x: Value, to: Type) -> Value:
    if x.type == to:
        return x
    if x.type == BOOL:
        return select(module, x, module.constant(1, to), module.constant(0, to))
    if to == BOOL:
        return operate("not_equal", module, x, module.constant(0, x.type))
    if (x.type.kind, to.kind) not in _CONVERSIONS:
        return bitcast(module, cast(module, x, to._replace(kind=x.type.kind)), to)
    return module.compute(_CONVERSIONS[x.type.kind, to.kind], to, x.id)


def vector(module: Module, *parts: Value) -> Value:
    of = parts[0].type
    ids = [require(part, of) for part in parts]
    return module.compute("CompositeConstruct", of._replace(lanes=len(parts)), *ids)


def component(module: Module, x: Value, position: int) -> Value:
    if x.type.lanes <= max(position, 1):
        raise TypeError(f"{x.type} has no component {position}")
    return module.compute("CompositeExtract", x.type.scalar, x.id, position)


def _multiply_high(module: Module, a: Value, b: Value) -> Value:
    both = module.declare("TypeStruct", *[module.type_id(UINT32)] * 2)
    product = module.result("UMulExtended", both, require(a, UINT32), require(b, UINT32))
    return module.compute("CompositeExtract", UINT32, product, 1)


def _dot4(instruction: str, of: Type, module: Module, a: Value, b: Value) -> Value:
    module.capabilities |= {"DotProduct", "DotProductInput4x8BitPacked"}
    words = (bitcast(module, each, UINT32).id for each in (a, b))
    return bitcast(module, module.compute(instruction, of, *words, _PACKED_BYTES), INT32)


def _half_from_bits(module: Module, bits: Value) -> Value:
    both = module.compute("UnpackHalf2x16", FLOAT32._replace(lanes=2), require(bits, UINT32))
    return component(module, both, 0)


def _pack_float16(module: Module, low: Value, high: Value) -> Value:
    # Unlike GLSL's PackHalf2x16, a conversion follows the module's rounding mode.
    # To bfloat16 it does not: NVIDIA's driver truncates.
    return bitcast(module, cast(module, vector(module, low, high), Type("f", 16, 2)), UINT32)


def _lane(module: Module) -> Value:
    module.capabilities.add("GroupNonUniform")
    return module.built_in("SubgroupLocalInvocationId")


def _shuffle(module: Module, x: Value, lane: Value) -> Value:
    module.capabilities.add("GroupNonUniformShuffle")
    scope = module.word(Scope.SUBGROUP)
    return module.compute("GroupNonUniformShuffle", x.type, scope, x.id, require(lane, UINT32))


def _ballot(module: Module, condition: Value, word: Value) -> Value:
    module.capabilities.add("GroupNonUniformBallot")
    scope, four_words = module.word(Scope.SUBGROUP), UINT32._replace(lanes=4)
    votes = module.compute("GroupNonUniformBallot", four_words, scope, require(condition, BOOL))
    return module.compute("VectorExtractDynamic", UINT32, votes.id, require(word, UINT32))


#: What a program can call. Each is given the module first.
FUNCTIONS: dict[str, Callable[..., object]] = {
    **{op: functools.partial(operate, op) for op in _INSTRUCTIONS},
    **{f"fast_{op}": functools.partial(operate, op, is_exact=False) for op in _INSTRUCTIONS},
    "select": select,
    "cast": cast,
    "bitcast": bitcast,
    "vector": vector,
    "words": lambda module, x: bitcast(module, x, _TWO_WORDS),
    "multiply_high": _multiply_high,
    "dot4_signed": functools.partial(_dot4, "SDot", INT32),
    "dot4_unsigned": functools.partial(_dot4, "UDot", UINT32),
    "half_from_bits": _half_from_bits,
    "pack_float16": _pack_float16,
    "lane": _lane,
    "shuffle": _shuffle,
    "ballot": _ballot,
}
