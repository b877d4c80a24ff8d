"""Telling PyTorch of the device."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from kernelry_torch.aten.table import Operator, aten, loaded_table
from kernelry_torch.device import (
    accelerator,
    attention,
    autocast,
    distributed,
    generators,
    inference,
    module,
    storages,
    tensor_files,
)
from kernelry_torch.device.dispatch import Kernel, is_registered, kernel_for
from kernelry_torch.device.forms import form_of
from kernelry_torch.device.guard import make_guard
from kernelry_torch.device.storage_operators import KERNELS, NAME

_internals: Any = torch._C
_setup: Any = _setup_privateuseone_for_python_backend
_kernel = functools.cache(kernel_for)
# PyTorch builds these from views and `empty`, and their mappings know nothing of strides.
_LEFT_TO_PYTORCH = ("as_strided", "empty", "_unsafe_view", "unsafe_", "resize", "lift", "copy.")


@functools.cache
def library(namespace: str) -> Any:
    """Where kernels are registered. They last as long as this object."""
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def register() -> None:
    """Add the device, its kernels and `torch.kernelry` to PyTorch."""
    _setup(NAME, module, None, make_guard())
    # Autograd starts a thread for each device only once, which may have been before this import.
    torch.autograd.set_multithreading_enabled(False)
    _register_kernels()
    _register_autocast()
    storages.register()
    accelerator.register()
    generators.register()
    tensor_files.register()
    # No driver offers pinned memory, which a DataLoader asks for wherever there is an accelerator.
    library("aten").impl(aten._pin_memory.default, lambda x, device=None: x.clone(), "CPU")
    # PyTorch chooses a tensor's format with dozens of small operators, each read back.
    printer: Any = torch._tensor_str
    printer._tensor_str = functools.partial(_printed, printer._tensor_str)


def _operators(key: str) -> Iterator[Operator]:
    for name in _internals._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, rest = name.partition("::")
        if namespace == "aten":
            packet, _, overload = rest.partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


def _register_kernels() -> None:
    table = loaded_table()
    known = {*table.mappings, *table.rewrites}
    stems = {each._schema.name.removesuffix("_functional") for each in known}
    # The fallback gets only what has no default, so these are named one by one.
    taken = {*known, *_operators("CPU")}
    for operator in _operators("CompositeExplicitAutograd"):
        if (
            operator._schema.name.removesuffix("_") in stems
            and form_of(operator).functional in known
        ):
            taken.add(operator)
    composites = inference.kernels() | {accelerator.COMPATIBLE: accelerator.can_take_data}
    composites[aten.scaled_dot_product_attention.default] = attention.kernel
    kernels = {
        each: _lazily(each) for each in taken - composites.keys() if _is_computed(each)
    } | KERNELS
    with warnings.catch_warnings(action="ignore"):  # That the collectives' kernels are replaced.
        for operator, kernel in (*kernels.items(), *distributed.kernels()):
            library(operator.namespace).impl(operator, _untraced(kernel), "PrivateUse1")
    library("_").fallback(_untraced(_run_any), "PrivateUse1")
    for operator, kernel in composites.items():
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library("aten").impl(operator, _untraced(kernel), key)


def _is_computed(operator: Operator) -> bool:
    if operator.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & {*operator.tags}:
        return False
    if not _internals._dispatch_has_kernel(operator._name):
        return False
    # A kernel of ours would hide the parts from which autograd gets the gradient.
    if is_registered(operator, "CompositeImplicitAutograd") and not is_registered(
        operator, "Autograd"
    ):
        return False
    return not operator.__name__.removeprefix("new_").startswith(_LEFT_TO_PYTORCH)


def _lazily(operator: Operator) -> Callable[..., Any]:
    is_mapped = operator in loaded_table().mappings
    return kernel_for(operator) if is_mapped else functools.partial(_run_any, operator)


def _run_any(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(operator)(*args, **kwargs)


def _untraced(kernel: Any) -> Any:
    """Keep `torch.compile` from compiling a kernel that runs between its graphs."""
    function = kernel.__call__ if isinstance(kernel, Kernel) else getattr(kernel, "func", kernel)
    if code := getattr(function, "__code__", None):
        frames = _internals._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return kernel


def _register_autocast() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in _operators("AutocastCUDA"):
        if "cudnn" not in operator._name and "flash" not in operator._name:
            kernel = _untraced(autocast.kernel_for(operator))
            library("aten").impl(operator, kernel, "AutocastPrivateUse1")


def _printed(original: Callable[..., str], tensor: torch.Tensor, indent: int) -> str:
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return original(
        tensor.detach().cpu() if is_real and tensor.device.type == NAME else tensor, indent
    )
