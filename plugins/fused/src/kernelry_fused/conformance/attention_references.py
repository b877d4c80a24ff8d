"""Every form of attention by its textbook formula, with all the scores in memory."""

import math
from typing import Any

import numpy as np

from kernelry_fused.conformance.references import Array, Result, dropout, masked_softmax


def split_qkv(qkv: Array) -> Result:
    return tuple(qkv.transpose(2, 0, 3, 1, 4))


def attention_delta(dy: Array, output: Array, dlog_sum_exp: Array) -> Result:
    return np.einsum("...i,...i", dy, output) - dlog_sum_exp


def _scale(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _attention_dropout(x: Array, key: Array | None, rate: float) -> Result:
    return x if key is None else dropout(x, key, rate=rate)


def causal_attention(
    qkv: Array, key: Array | None = None, scale: float | None = None, dropout: float = 0.0
) -> Result:
    q, k, v = split_qkv(qkv)
    scores = np.where(np.tri(q.shape[2], dtype=bool), q @ k.mT * _scale(q, scale), -np.inf)
    peak = scores.max(axis=-1, initial=-np.inf)
    weights = np.tril(np.exp(scores - peak[..., None]))
    total = weights.sum(axis=-1)
    output = _attention_dropout(weights / total[..., None], key, dropout) @ v
    return output.swapaxes(1, 2), (peak + np.log(total)).swapaxes(1, 2)


def causal_attention_grad(
    dy: Array,
    qkv: Array,
    log_sum_exp: Array,
    delta: Array,
    key: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Result:
    q, k, v = split_qkv(qkv)
    dy, log_sum_exp, delta = (x.swapaxes(1, 2) for x in (dy, log_sum_exp, delta))
    weights = np.tril(np.exp(q @ k.mT * _scale(q, scale) - log_sum_exp[..., None]))
    dweights = _attention_dropout(dy @ v.mT, key, dropout)
    dscores = weights * (dweights - delta[..., None]) * _scale(q, scale)
    dv = _attention_dropout(weights, key, dropout).mT @ dy
    return np.stack([dscores @ k, dscores.mT @ q, dv]).transpose(1, 3, 0, 2, 4)


class _Scores:
    """A call of Attention with every head's keys written out, and all its scores."""

    def __init__(self, q: Array, k: Array, v: Array, *others: Any, **attrs: Any) -> None:
        mask, offsets, self.key = (*others, None, None, None)[:3]
        self.is_matrix, self.attrs = q.ndim == 2, attrs
        self.q, k, v = map(self.by_head, (q, k, v))
        self.key_heads = k.shape[-3]
        self.k, self.v = (np.repeat(x, self.q.shape[-3] // self.key_heads, -3) for x in (k, v))
        self.scale = _scale(q, attrs.get("scale"))
        scores = self.q @ self.k.mT * self.scale
        ahead = np.arange(scores.shape[-1]) - np.arange(scores.shape[-2])[:, None]
        ahead = ahead - attrs.get("offset", 0)
        if offsets is not None:
            ahead = ahead - offsets[..., None, None, None]
        hidden = (abs(ahead) >= attrs.get("window", np.inf)) | (ahead > 0) & attrs.get(
            "causal", False
        )
        self.is_additive = mask is not None and mask.dtype != bool
        if mask is not None:
            scores = scores + mask if self.is_additive else np.where(mask, scores, -np.inf)
        self.scores = np.where(hidden, -np.inf, scores)

    def by_head(self, x: Array) -> Array:
        if self.is_matrix:
            return x[None]
        return x if self.attrs.get("heads_first", True) else x.swapaxes(-3, -2)

    def as_given(self, x: Array) -> Result:
        return x[0] if self.is_matrix else self.by_head(x)

    def dropped(self, x: Array) -> Result:
        return _attention_dropout(x, self.key, self.attrs.get("dropout", 0.0))

    def weights(self, log_sum_exp: Array) -> Result:
        return np.exp(self.scores - np.where(np.isinf(log_sum_exp), 0, log_sum_exp))

    def backward(self, dy: Array, log_sum_exp: Array, delta: Array) -> tuple[Array, Array]:
        weights = self.weights(self.by_head(log_sum_exp[..., None]))
        dweights = self.dropped(self.by_head(dy) @ self.v.mT)
        return weights, weights * (dweights - self.by_head(delta[..., None]))


def attention(*inputs: Any, **attrs: Any) -> Result:
    call = _Scores(*inputs, **attrs)
    log_sum_exp = np.logaddexp.reduce(call.scores, axis=-1, keepdims=True, initial=-np.inf)
    output = call.dropped(call.weights(log_sum_exp)) @ call.v
    output = call.as_given(np.where(log_sum_exp == -np.inf, attrs.get("empty_rows", 0), output))
    statistic = call.as_given(log_sum_exp)[..., 0]
    return output, statistic, *[np.zeros_like(statistic)] * call.is_additive


def attention_grad(
    dy: Array, log_sum_exp: Array, delta: Array, *inputs: Any, **attrs: Any
) -> Result:
    call = _Scores(*inputs, **attrs)
    weights, dscores = call.backward(dy, log_sum_exp, delta)
    repeated = dscores.mT @ call.q * call.scale, call.dropped(weights).mT @ call.by_head(dy)
    shared = (np.stack(np.split(x, call.key_heads, axis=-3), axis=-4).sum(-3) for x in repeated)
    return tuple(map(call.as_given, (dscores @ call.k * call.scale, *shared)))


def attention_mask_grad(
    dy: Array, log_sum_exp: Array, delta: Array, *inputs: Any, **attrs: Any
) -> Result:
    dscores, mask = _Scores(*inputs, **attrs).backward(dy, log_sum_exp, delta)[1], inputs[3]
    owners = np.broadcast_to(np.arange(mask.size).reshape(mask.shape), dscores.shape)
    return np.bincount(owners.ravel(), dscores.ravel(), mask.size).reshape(mask.shape) * 1.0


def append_to_cache(cache: Array, qkv: Array, position: Array) -> Result:
    cache = cache.copy()
    for token in range(qkv.shape[1]):
        if 0 <= position + token < cache.shape[1]:
            cache[:, position + token] = qkv[:, token, 1:]
    return cache


def cached_attention(
    qkv: Array, cache: Array, position: Array, scale: float | None = None
) -> Result:
    scores = np.einsum("bthd,bshd->bhts", qkv[:, :, 0], cache[:, :, 0])
    visible = np.tri(qkv.shape[1], cache.shape[1], int(position), bool)
    weights = masked_softmax(scores, visible, _scale(qkv, scale))
    return np.einsum("bhts,bshd->bthd", weights, cache[:, :, 1])
