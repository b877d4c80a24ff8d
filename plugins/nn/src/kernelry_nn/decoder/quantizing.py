"""Quantises a model's matrices as they are read."""

from collections.abc import Mapping

import kernelry_fused as kf
from kernelry.authoring import require
from kernelry_nn.decoder.stored import BLOCKS, FLOAT_BYTES, StoredTensor

# For rows that are not whole blocks of 256: a format of small blocks that is at least as exact.
_NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q8_0", "Q6_K": "Q8_0"}


def format_named(name: str) -> str:
    """A quantised format's name, given in any case."""
    form = str(name).upper()
    require(form in BLOCKS, f"quantize must be one of {', '.join(BLOCKS)}, not {name!r}")
    return form


def quantized(tensors: Mapping[str, StoredTensor], form: str | None) -> dict[str, StoredTensor]:
    """The tensors with their float matrices in a format, or in the nearest that their width allows.

    The matrix that gives the logits suffers most from rounding, so it gets six bits at least.
    """
    if form is None:
        return dict(tensors)
    head = "head.weight" if "head.weight" in tensors else "tokens.weight"
    return {
        name: _quantized(tensor, "Q6_K" if name == head and form != "Q8_0" else form)
        for name, tensor in tensors.items()
    }


def _quantized(tensor: StoredTensor, form: str) -> StoredTensor:
    if len(tensor.shape) != 2 or tensor.format not in FLOAT_BYTES or tensor.shape[1] % 32:
        return tensor
    form = _NARROW[form] if tensor.shape[1] % BLOCKS[form][0] else form
    return StoredTensor(tensor.shape, form, lambda: kf.quantize(tensor.read(), form))
