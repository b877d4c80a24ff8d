"""`scaled_dot_product_attention` as one operator. PyTorch would decompose it for this device."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from kernelry_torch.aten.families.attention import ATTENTION, GRADIENT, MASK_GRADIENT, RESULT_ALONE
from kernelry_torch.aten.table import aten
from kernelry_torch.device.inference import is_inference, is_transformed, is_unwatched
from kernelry_torch.device.shortcuts import with_shortcuts


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, options: dict[str, Any], *inputs: torch.Tensor | None) -> Any:
        y, log_sum_exp = ATTENTION(*inputs, **options)
        context.options = options
        context.save_for_backward(y, log_sum_exp, *inputs)
        return y

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, dy: torch.Tensor) -> Any:
        given, options = (dy, *context.saved_tensors), context.options
        dmask = MASK_GRADIENT(*given, **options) if context.needs_input_grad[4] else None
        return None, *GRADIENT(*given, **options), dmask, None


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The fused operator, which has a gradient, for batches of heads; else PyTorch's formula."""
    if (
        _wants_formula()
        or not 0 <= dropout_p < 1
        or not _is_plain(query, key, value, enable_gqa)
        or (attn_mask is not None and (is_causal or not _fits(attn_mask, query, key)))
    ):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten.scaled_dot_product_attention.default._op_dk(
            torch._C.DispatchKey.CompositeImplicitAutograd,
            *arguments,
            scale=scale,
            enable_gqa=enable_gqa,
        )
    bias = None if attn_mask is None else _bias(attn_mask, query.dtype)
    heads = [query, key, value]
    if by_position := all(map(_lies_by_position, heads)):
        heads = [x.transpose(1, 2) for x in heads]
    seed = None
    if dropout_p:
        seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=query.device)
    options = {"causal": is_causal, "scale": scale, "dropout": dropout_p}
    options["heads_first"] = not by_position
    if is_inference(*heads, bias):
        y = RESULT_ALONE(*heads, bias, seed, **options)
    else:
        y = _Attention.apply(options, *heads, bias, seed)  # type: ignore[no-untyped-call]
    return y.transpose(1, 2) if by_position else y


_inferring = with_shortcuts(scaled_dot_product_attention)


def kernel(*args: Any, **kwargs: Any) -> Any:
    """The same, with shortcuts where no gradient is wanted."""
    is_plain = is_unwatched(*args[:4]) and not _wants_formula()
    return (_inferring if is_plain else scaled_dot_product_attention)(*args, **kwargs)


def _wants_formula() -> bool:
    """The fused operator has no second or forward derivative, and no rule for `vmap`."""
    allowed = torch.backends.cuda  # Where `sdpa_kernel` keeps its choice for every device.
    is_fused = allowed.flash_sdp_enabled() or allowed.mem_efficient_sdp_enabled()  # type: ignore[no-untyped-call]
    return is_transformed() or (allowed.math_sdp_enabled() and not is_fused)  # type: ignore[no-untyped-call]


def _lies_by_position(heads: torch.Tensor) -> bool:
    return bool(heads.stride(1) == heads.shape[3])


def _is_plain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, groups: bool) -> bool:
    return (
        query.ndim == key.ndim == value.ndim == 4
        and query.dtype == key.dtype == value.dtype
        and query.is_floating_point()
        and 0 not in (*query.shape, *value.shape)
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if groups else query.shape[1] == key.shape[1])
    )


def _fits(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    return (
        2 <= mask.ndim <= 4
        and mask.dtype in (torch.bool, query.dtype)
        and all(
            size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
        )
    )


def _bias(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not mask.requires_grad:
        for axis in range(mask.ndim):
            if mask.stride(axis) == 0:
                mask = mask.narrow(axis, 0, 1)
    if mask.dtype == torch.bool:
        mask = mask.to(dtype).log()
    return mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]
