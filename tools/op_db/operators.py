"""PyTorch's operator database by name, and the operators of Core ATen."""

import functools

import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

# PyTorch searches the stack for the running test, slowly, whenever samples are drawn. None runs.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

aten = torch.ops.aten
FLOATS = torch.linspace(-2, 3, 48).sin().reshape(1, 2, 4, 6)
INTEGERS = torch.arange(-5, 7)
VECTOR = torch.tensor([0.5, 2.0])

# Calls of the operators of Core ATen that no sample of the database reaches.
_CORE_CALLS = {
    aten._native_batch_norm_legit_no_training.default: (FLOATS, *[VECTOR] * 4, 0.1, 1e-3),
    aten.adaptive_avg_pool1d.default: (FLOATS[0], [4]),
    aten.avg_pool1d.default: (FLOATS[0], [3], [2], [1]),
    aten.bitwise_and.Scalar: (INTEGERS, 6),
    aten.bitwise_or.Scalar: (INTEGERS, 6),
    aten.bitwise_or.Tensor: (INTEGERS, INTEGERS.flip(0)),
    aten.bitwise_xor.Scalar: (INTEGERS, 6),
    aten.bitwise_xor.Tensor: (INTEGERS, INTEGERS.flip(0)),
    aten.clamp.default: (FLOATS, -0.5, 0.25),
    aten.copy.default: (FLOATS, INTEGERS[:6]),
    aten.fmod.Scalar: (FLOATS, -0.3),
    aten.native_dropout.default: (FLOATS, 0.5, True),
    aten.upsample_bilinear2d.vec: (FLOATS, None, False, [1.7, 0.6]),
    aten.upsample_nearest2d.vec: (FLOATS, [5, 9], None),
    aten.var.dim: (FLOATS, [1, 3]),
    aten.sym_numel.default: (FLOATS,),
    aten.sym_size.int: (FLOATS, 2),
    aten.sym_storage_offset.default: (FLOATS[:, 1],),
    aten.sym_stride.int: (FLOATS.mT, 2),
}
_CORE_KEYWORDS = {
    aten.atan2.out: SampleInput(FLOATS, FLOATS + 1, out=FLOATS * 0),
    aten.div.Scalar_mode: SampleInput(FLOATS, 0.3, rounding_mode="floor"),
    aten.randperm.default: SampleInput(9, device="cpu"),
}
if hasattr(aten, "sym_is_contiguous"):
    _CORE_CALLS[aten.sym_is_contiguous.default] = (FLOATS.mT,)


def _direct(operator, sample):
    samples = {"sample_inputs_func": lambda *_, **__: [sample], "supports_autograd": False}
    return OpInfo(
        f"core.{operator}", op=operator, dtypes=_dispatch_dtypes([torch.float32]), **samples
    )


_CORE = {operator: SampleInput(*args) for operator, args in _CORE_CALLS.items()} | _CORE_KEYWORDS
OPERATORS = {op.full_name: op for op in (*op_db, *map(_direct, _CORE, _CORE.values()))}


@functools.cache
def core_operators():
    """The names of the overloads in Core ATen."""
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    overloads = (
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names
    )
    return {str(each) for each in overloads if torch.Tag.core in each.tags}
