"""Causal self-attention on packed queries, keys and values: a form of Attention.

`qkv` is [batch, length, 3, heads, head_size]: the output of one matrix product, reshaped. Results
are [batch, length, heads, head_size], which reshapes into the input of the next product.
"""

from collections.abc import Mapping
from typing import Any

import kernelry as kr
from kernelry.authoring import require, run, run_many
from kernelry_fused.kernels.attention import (
    Attention,
    AttentionFacts,
    AttentionGrad,
    checked_scale,
)
from kernelry_fused.kernels.checks import require_floats, require_shape, wide_dtype
from kernelry_fused.kernels.delta import AttentionDelta
from kernelry_fused.kernels.dropout import check_dropout

AS_PACKED = {"causal": True, "heads_first": False}


def packed_facts(qkv: kr.Meta, scale: float | None = None, dropout: float = 0.0) -> AttentionFacts:
    """Checks a packed tensor and reads its sizes."""
    require_floats(qkv=qkv)
    require(
        qkv.ndim == 5 and qkv.shape[2] == 3 and min(qkv.shape[3:]) > 0,
        "qkv must have shape (batch, length, 3, heads, head_size)",
    )
    batch, length, _, heads, size = qkv.shape
    sizes = (batch,), heads, heads, length, length, size, size, checked_scale(scale, size)
    return AttentionFacts(*sizes, heads_first=False, causal=True, dropout=dropout)


@kr.spec
def SplitQKV(qkv: kr.Meta) -> tuple[kr.Meta, ...]:
    """The queries, keys and values of `qkv`, each [batch, heads, length, head_size]."""
    batch, length, heads, head_size = packed_facts(qkv).shape
    return (kr.Meta((batch, heads, length, head_size), qkv.dtype),) * 3


@kr.spec
def CausalAttention(
    qkv: kr.Meta, key: kr.Index | None = None, *, scale: float | None = None, dropout: float = 0.0
) -> kr.Inferred:
    """Each query's average of the values up to its own position, weighted by softmax.

    The second output is the log-sum-exp of each query's scaled scores, [batch, length, heads].
    The weights go through Dropout as one tensor of [batch, heads, length, length].
    """
    facts = packed_facts(qkv, scale, dropout)
    check_dropout(key, dropout)
    outputs = kr.Meta(facts.shape, qkv.dtype), kr.Meta(facts.shape[:3], wide_dtype(qkv.dtype))
    return kr.Inferred(outputs, facts=facts)


@kr.spec
def CausalAttentionGrad(
    dy: kr.Meta,
    qkv: kr.Meta,
    log_sum_exp: kr.Meta,
    delta: kr.Meta,
    key: kr.Index | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> kr.Inferred:
    """The gradient of CausalAttention for `qkv`.

    `delta` [batch, length, heads] is the sum of `dy * output` over each head. With the weights
    `p = exp(scale * q @ k.T - log_sum_exp)`, the scores' gradient is
    `p * (Dropout(dy @ v.T) - delta)`.
    """
    facts = packed_facts(qkv, scale, dropout)
    check_dropout(key, dropout)
    require_floats(dy=dy, log_sum_exp=log_sum_exp, delta=delta)
    require_shape(facts.shape, dy=dy)
    require_shape(facts.shape[:3], log_sum_exp=log_sum_exp, delta=delta)
    wide = wide_dtype(qkv.dtype)
    return kr.Inferred(qkv, cast={"dy": qkv.dtype, "log_sum_exp": wide, "delta": wide}, facts=facts)


def _swap_heads(x: kr.Tensor) -> kr.Tensor:
    """Between [batch, length, heads, n] and [batch, heads, length, n]."""
    return kr.permute_dims(x, (0, 2, 1, 3))


@kr.composite(SplitQKV)
def _split_qkv(call: kr.KernelCall, qkv: kr.Tensor) -> tuple[kr.Tensor, ...]:
    return tuple(_swap_heads(qkv[:, :, part]) for part in range(3))


@kr.gradient(SplitQKV)
def _split_qkv_gradient(
    call: kr.KernelCall, qkv: kr.Tensor, output: tuple[kr.Tensor, ...]
) -> Mapping[Any, Any]:
    return {"qkv": _packed}


def _packed(parts: tuple[kr.Tensor, ...]) -> kr.Tensor:
    return kr.stack([_swap_heads(part) for part in parts], axis=2)


@kr.composite(CausalAttention)
def _causal_attention(
    call: kr.KernelCall, qkv: kr.Tensor, key: kr.Tensor | None
) -> tuple[kr.Tensor, ...]:
    inputs = *kr.unstack(qkv, axis=2), None, None, key
    return run_many(Attention, *inputs, **call.attrs, **AS_PACKED)


@kr.composite(CausalAttentionGrad)
def _causal_attention_grad(
    call: kr.KernelCall,
    dy: kr.Tensor,
    qkv: kr.Tensor,
    log_sum_exp: kr.Tensor,
    delta: kr.Tensor,
    key: kr.Tensor | None,
) -> kr.Tensor:
    inputs = dy, log_sum_exp, delta, *kr.unstack(qkv, axis=2), None, None, key
    return kr.stack(run_many(AttentionGrad, *inputs, **call.attrs, **AS_PACKED), axis=2)


@kr.gradient(CausalAttention)
def _causal_attention_gradient(
    call: kr.KernelCall, qkv: kr.Tensor, key: kr.Tensor | None, output: tuple[kr.Tensor, kr.Tensor]
) -> Mapping[Any, Any]:
    average, log_sum_exp = output

    def backward(gradients: tuple[kr.Tensor, kr.Tensor]) -> kr.Tensor:
        dy, dlog_sum_exp = gradients
        delta = run(AttentionDelta, dy, average, dlog_sum_exp)
        return run(CausalAttentionGrad, dy, qkv, log_sum_exp, delta, key, **call.attrs)

    return {"qkv": backward}
