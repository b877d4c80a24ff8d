"""The references and the cases of products with weights in GGUF's formats, or in short floats."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kernelry_fused.conformance import references
from kernelry_fused.conformance.inputs import int32
from kernelry_fused.conformance.references import Array

if TYPE_CHECKING:
    from kernelry_conformance import Kit

# The weights in a block, and the bytes that it has in each plane of a row.
_PLANES = {
    "Q8_0": (32, (32, 2)),
    "Q4_0": (32, (16, 2)),
    "Q5_0": (32, (16, 2, 4)),
    "Q4_K": (256, (144,)),
    "Q5_K": (256, (176,)),
    "Q6_K": (256, (208, 2)),
}
# Operands that are rounded to float16 give what float16 would.
_ROUNDED = {"float32": (3e-3, 2e-3)}


def _fields(data: Array, bits: int, span: int) -> Array:
    """For each run of `span` bytes, their lowest fields, then their next ones, and so on."""
    digits = np.unpackbits(data.reshape(len(data), -1, span, 1), axis=-1, bitorder="little")
    numbers = digits.reshape(*digits.shape[:3], -1, bits) @ 2.0 ** np.arange(bits)
    return numbers.swapaxes(2, 3).reshape(len(data), -1)


def _halves(data: Array) -> Array:
    return data.copy().view(np.float16).astype(np.float64)


def _block_weights(format: str, body: Array, *planes: Array) -> Any:
    if format == "Q8_0":
        return body.view(np.int8) * _halves(planes[0])
    if format in ("Q4_0", "Q5_0"):
        top = 16 * _fields(planes[1], 1, 1) - 8 if planes[1:] else 0
        return (_fields(body, 4, 16) + top - 8) * _halves(planes[0])
    if format == "Q6_K":
        codes = _fields(body[:, :128], 4, 64) + 16 * _fields(body[:, 128:192], 2, 32) - 32
        return codes * body[:, 192:].view(np.int8).repeat(16, 1) * _halves(planes[0])
    codes = _fields(body[:, -128:], 4, 32)
    if format == "Q5_K":
        codes += 16 * _fields(body[:, 16:48], 1, 32)
    early = body[:, 4:12].reshape(-1, 2, 4)
    late = _fields(body[:, 12:16], 4, 4).reshape(-1, 2, 4) + early // 64 * 16
    factors = np.concatenate([early % 64, late], 2).repeat(32, 2) * _halves(body[:, :4])[..., None]
    return codes * factors[:, 0] - factors[:, 1]


def _matrix(words: Array, format: str, width: int) -> Array:
    if not format:
        return words
    block, sizes = _PLANES[format]
    data, planes = np.ascontiguousarray(words).view(np.uint8), []
    for size in sizes:
        length = width // block * size
        planes.append(data[:, :length].reshape(-1, size))
        data = data[:, length + -length % 16 :]
    weights: Array = _block_weights(format, *planes).reshape(len(words), width)
    return weights


def linear(
    x: Array, weights: Array, format: str = "", width: int = 0, transpose: bool = True, **_: Any
) -> Any:
    matrix = _matrix(weights, format, width)
    return x @ (matrix.T if transpose else matrix)


def fused_linear(
    x: Array,
    weights: Array,
    norm: Array | None = None,
    epsilon: float = 1e-5,
    activation: str = "",
    **attrs: Any,
) -> Any:
    y = linear(x if norm is None else references.rms_norm(x, norm, epsilon), weights, **attrs)
    half = y.shape[-1] // 2
    return references.gated(y[..., :half], y[..., half:], activation) if activation else y


def quantized_rows(words: Array, ids: Array, format: str, width: int) -> Any:
    is_known = (ids >= 0) & (ids < len(words))
    rows = _matrix(words, format, width)[ids * is_known]
    return np.where(is_known[..., None], rows, 0).astype(np.float32)


def _words(format: str, rows: int, width: int) -> Array:
    """Random bytes, but for float16 scales of both signs that make weights of about 0.05."""
    random, (block, sizes) = np.random.default_rng(rows), _PLANES[format]
    planes = [random.integers(256, size=(rows, width // block, n), dtype=np.uint8) for n in sizes]
    scales = planes[1] if planes[1:] else planes[0][..., :4]
    spread = {"Q8_0": 4e-4, "Q4_0": 6e-3, "Q5_0": 3e-3, "Q6_K": 3e-5}.get(format, 6e-5)
    scales.view(np.float16)[...] = random.normal(0, spread, scales[..., ::2].shape)
    flat = [plane.reshape(rows, -1) for plane in planes]
    return np.hstack([np.pad(x, [(0, 0), (0, -x.shape[1] % 16)]) for x in flat]).view(np.int32)


def _words_of_halves(rows: int, width: int) -> Array:
    """Q6_K weights that float16 holds exactly: a code, six bits of a scale and a power of two."""
    data, blocks = _words("Q6_K", rows, width).view(np.uint8), width // 256
    data[:, : blocks * 208].reshape(rows, blocks, 208)[..., 192:] &= 0xFC
    scales = data[:, blocks * 208 : blocks * 210].view(np.float16)
    scales[...] = np.ldexp(np.sign(scales), np.frexp(scales)[1])
    return data.view(np.int32)


def add_cases(kit: "Kit") -> None:
    """Adds each format with one row, a few and many, both ways, and sizes that end within tiles."""
    normal = kit.normal
    products = kit.kernel("kernelry.Linear", linear)
    layers = kit.kernel("kernelry.FusedLinear", fused_linear)
    lookups = kit.kernel("kernelry.QuantizedRows", quantized_rows, dtypes=["float32"], derive=False)
    # Other sizes would need other words, and random ones have scales that are not finite.
    packed, packed_layers = (
        each.using(derive=False, gradient=False) for each in (products, layers)
    )
    for format, (block, _) in _PLANES.items():
        width = 96 if block == 32 else 768
        attrs: dict[str, Any] = {"format": format, "width": width}
        words, is_quick = _words(format, 37, width), format == "Q4_K"
        lookups.add(words, int32([[36, 0], [-1, 37], [5, 5]]), **attrs)
        packed.using(dtypes=["float32", "float16"], quick=False).add(normal(width), words, **attrs)
        single = packed.using(dtypes=["float32"], quick=False)
        single.add(normal(35, width), words, **attrs)
        if format in ("Q8_0", "Q4_0", "Q4_K"):
            rounded = single.using(tolerance=_ROUNDED)
            for rows in (1, 35):
                rounded.add(normal(rows, width), words, rounding="float16", **attrs)
        single.using(quick=is_quick).add(normal(3, 37), words, transpose=False, **attrs)

    # In sums this long, rounding alone can exceed the tolerance, so the operands need none.
    attrs, words = {"format": "Q6_K", "width": 2304}, _words_of_halves(70, 2304)
    for rows in (1, 3, 16, 270):
        rounded = packed.using(dtypes=["float32"], tolerance=_ROUNDED, quick=rows in (1, 16))
        x = normal(rows, 2304).then(lambda x: x.astype(np.float16))
        rounded.add(x, words, rounding="float16", **attrs)
    words = _words("Q6_K", 70, 2304)
    layer = packed_layers.using(dtypes=["float32", "float16"], quick=True)
    layer.add(normal(2, 2304), words, normal(2304), activation="silu", **attrs)

    attrs, words = {"format": "Q4_0", "width": 32}, _words("Q4_0", 6, 32)
    packed.using(gradient=["x"]).add(normal(2, 1, 32), words, **attrs)
    packed.add(normal(0, 32), words, **attrs)
    packed.refuses(normal(64), words, **attrs).refuses(normal(32), words, format="Q8_0", width=32)
    packed.refuses(normal(32), words, format="Q4_K", width=32)
    packed.refuses(normal(32), words, format="Q2_K", width=32)
    packed.refuses(normal(32), words, rounding="int8", **attrs)
    lookups.refuses(words, int32([0]), format="Q4_0", width=64)

    products.add(normal(2, 12), normal(5, 12)).add(normal(3, 5), normal(5, 7), transpose=False)
    short = normal(19, 300, scale=0.05).astype("float16")
    mixed: dict[str, Any] = {"gradient": False, "dtypes": ["float32"]}
    products.using(**mixed).add(normal(300), short).add(normal(21, 300), short)
    products.using(**mixed).add(normal(7, 64), normal(19, 64, scale=0.05).astype("float16"))
    layers.add(normal(3, 8), normal(6, 8), normal(8), activation="gelu_tanh", epsilon=0.1)
    layers.using(**mixed).add(normal(300), short, normal(300))
    layers.add(normal(2, 4), normal(2, 4), activation="silu")
    layers.refuses(normal(4), normal(3, 4), activation="silu")
    layers.refuses(normal(4), normal(2, 4), normal(3))
