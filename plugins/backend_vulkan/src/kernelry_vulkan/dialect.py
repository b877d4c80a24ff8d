"""How programs for Vulkan are printed: as a syntax tree, of which `spirv` makes a module."""

from typing import Any

import kernelry_portable as kp

# Orders the bits of floats, upwards or flipped, with a NaN at the top either way.
_RANK = (
    "select(2139095040 < (bitcast({0}, int32) & 2147483647), 2147483647,"
    " bitcast({0}, int32) ^ (bitcast({0}, int32) >> 31 & 2147483647) ^ {1})"
).format
_UPDATE = "{{name}} = update({{memory}}, {{index}}, lambda seen: {})".format

_TEMPLATES = {
    **{
        f"{op}.fast": f"fast_{op}({{0}}, {{1}})" for op in ("add", "subtract", "multiply", "divide")
    },
    **kp.calls("ceil", "trunc", "rint", "rsqrt", "exp2"),
    **kp.calls("multiply_high", arity=2),
    **kp.calls("fma", arity=3),
    **kp.calls("vector", arity=4),
    "fast_exp": "exp({0})",
    "fast_exp2": "exp2({0})",
    "load4": "cast(load4({memory}, {index}), {vector})",
    **dict.fromkeys(("store4", "store.vector"), kp.TREE.templates["store"]),
    **{
        op: f"{{name}} = {op}({{memory}}, {{index}}, {{0}})"
        for op in ("atomic_add", "atomic_max", "atomic_min")
    },
    "atomic_add.float32": _UPDATE("seen + {0}"),
    **{
        f"{op}.float32": _UPDATE(
            f"select({_RANK('seen', flip)} < {_RANK('{0}', flip)}, {{0}}, seen)"
        )
        for op, flip in {"atomic_max": 0, "atomic_min": -1}.items()
    },
    "store_bits": "update({memory}, {index}, lambda seen: seen & {0} | {1})",
    **kp.calls("barrier", "shared_barrier", arity=0),
    "low_word": "words({0}).x",
    "high_word": "words({0}).y",
    "pair": "bitcast(vector({0}, {1}), {type})",
    # Where the device does not promise to keep a NaN or an infinity, operands are hidden from it.
    "hidden_zero": "bitcast(min({0}, 0), uint32)",
    "hidden_float.float64": "bitcast(vector(words({0}).x + {1}, words({0}).y), float64)",
}

_MATRIX_LOAD = "{{name}} = matrix_load({}, {{memory}}, {{0}}, {{1}}, '{{order}}')".format

# What each feature of a device adds: types, and templates. A template of None is removed.
_BY_FEATURE: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "float controls": ((), {"hidden_zero": None}),
    "int8": (("int8", "uint8"), {}),
    "int16": (("int16", "uint16"), {}),
    "float16": (("float16",), kp.calls("half_from_bits")),
    "float16 rounding": (
        (),
        {
            **kp.calls("pack_float16", arity=2),
            "round_to_half": "half_from_bits(pack_float16({0}, 0.0))",
        },
    ),
    "int64": (
        ("int64", "uint64"),
        {f"literal.{name}": f"literal({{0}}, {name})" for name in ("int64", "uint64")},
    ),
    "float64": (
        ("float64",),
        {"literal.float64": "literal({0}, float64)", "fma.float64": "fma({0}, {1}, {2})"},
    ),
    "float atomics": ((), {"atomic_add.float32": None}),
    "dot products": (
        (),
        {op: f"({op}({{0}}, {{1}}) + {{2}})" for op in ("dot4_signed", "dot4_unsigned")},
    ),
    "subgroups": (
        (),
        {
            "shuffle_xor": "shuffle({0}, lane() ^ cast({1}, uint32))",
            "ballot": "(ballot({0}, lane() >> 5) >> (cast(lane(), int32) - {1} & 31))",
        },
    ),
    "matrices": (
        (),
        {
            "matrix_zeros": "{name} = matrix_zeros({rows}, {columns})",
            "matrix_load_a": _MATRIX_LOAD("'a', {dtype}, {rows}, {depth}"),
            "matrix_load_b": _MATRIX_LOAD("'b', {dtype}, {depth}, {columns}"),
            "matrix_store": "matrix_store({0}, {memory}, {1}, {2})",
            "matrix_sums": "{name} = matrix_sums({rows}, {columns}, {operands})",
            "matrix_a": "{name} = matrix_a({dtype}, {rows}, {depth}, {operands})",
            "matrix_element": "matrix_element({0}, {1})",
            "matrix_fetch": "{name} = matrix_fetch({memory}, {0}, {1})",
            "matrix_put": "matrix_put({memory}, {0}, {1})",
            **kp.calls("matrix_multiply", arity=3),
            **kp.calls("matrix_assign", arity=2),
        },
    ),
    # Metal lets a store to one component of a shared vector rewrite all four, which races.
    "portability": ((), {"store.vector": None}),
}


def dialect_with(features: frozenset[str], **settings: Any) -> kp.Dialect:
    """Return the dialect for a device's features. The settings go to `Dialect.extended`."""
    types: dict[str, str] = {}
    templates: dict[str, str | None] = dict(_TEMPLATES)
    for feature, (names, added) in _BY_FEATURE.items():
        if feature in features:
            types |= {name: name for name in names}
            templates |= added
    return kp.TREE.extended(
        "vulkan",
        types=types,
        templates=templates,
        has_half="float16" in features,
        has_copies=True,
        has_short_shared=True,
        has_open_edges=True,
        **settings,
    )
