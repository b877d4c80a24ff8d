"""The cases of every form of attention. Their sizes straddle the tiles, panels and runs."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelry_fused.conformance import attention_references as references
from kernelry_fused.conformance.inputs import HALF, KEY, WIDE, int32

if TYPE_CHECKING:
    from kernelry_conformance import Kit


def add_cases(kit: "Kit") -> None:
    """Adds the general kernels and their packed forms."""
    for add in _general, _delta, _packed, _cache:
        add(kit)


def _calls(kit: "Kit") -> list[tuple[tuple[int, ...], tuple[int, ...], int, list[Any], Any]]:
    """The shapes of q and k, the values' size, the later inputs and the attributes."""
    holes = np.array([[0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [0, 0, 0, 0, 1]], bool)
    barred = kit.values(np.where(holes, 0.5, -np.inf))
    padding = (np.arange(37) < [[30], [9]]).reshape(2, 1, 1, 37)
    late = {"heads_first": False, "causal": True}
    return [
        ((2, 4, 3, 4), (2, 2, 5, 4), 3, [kit.normal(4, 1, 5)], {"causal": True, "offset": 1}),
        ((1, 2, 3, 4), (1, 2, 5, 4), 4, [], {"causal": True}),
        ((3, 2), (5, 2), 2, [holes], {"scale": 0.3}),
        ((1, 3, 2), (1, 5, 2), 1, [barred], {}),
        ((2, 3, 2, 1), (2, 4, 1, 1), 2, [None, int32([-1, 2]), KEY], {**late, "dropout": 0.3}),
        ((2, 1, 1, 4, 3), (2, 1, 1, 4, 3), 3, [kit.normal(4, 1)], {"window": 2}),
        ((2, 4, 19, 8), (2, 2, 37, 8), 12, [padding], {"causal": True, "offset": 18}),
        ((2, 33, 3, 7), (2, 21, 1, 7), 5, [None, int32([-20, 3])], {**late, "window": 9}),
        ((1, 2, 140, 24), (1, 2, 150, 24), 24, [kit.normal(140, 150)], {"window": 20, "offset": 5}),
        ((1, 2, 17, 80), (1, 1, 70, 80), 66, [kit.normal(70), None, KEY], {"dropout": 0.2}),
        ((1, 18, 256), (1, 35, 256), 256, [], {}),
        ((2, 1, 256), (1, 40, 256), 256, [], {}),
        ((1, 2, 6), (1, 2100, 6), 5, [None, int32(2050)], {"causal": True, "window": 1500}),
        ((2, 2, 70, 32), (2, 2, 70, 32), 32, [], {}),
        ((2, 70, 2, 32), (2, 70, 2, 32), 32, [], late),
        ((1, 4, 33, 128), (1, 1, 33, 128), 128, [], {"causal": True}),
        ((1, 1, 197, 64), (1, 1, 77, 64), 64, [], {}),
        ((1, 2, 4), (1, 0, 4), 4, [], {}),
        ((1, 0, 4), (1, 3, 4), 4, [kit.normal(3)], {}),
        ((0, 2, 3, 4), (0, 1, 3, 4), 4, [], {}),
    ]


def _general(kit: "Kit") -> None:
    normal = kit.normal
    forward = kit.kernel("kernelry.Attention", references.attention, dtypes=WIDE)
    backward = kit.kernel("kernelry.AttentionGrad", references.attention_grad)
    of_mask = kit.kernel("kernelry.AttentionMaskGrad", references.attention_mask_grad)
    for shape, keys, value_size, others, attrs in _calls(kit):
        inputs = normal(*shape), normal(*keys), normal(*keys[:-1], value_size), *others
        is_additive = bool(others) and not isinstance(others[0], np.ndarray | None)
        is_small, is_tiled = math.prod(shape) < 100, shape[-2:] == (19, 8)
        for dtypes, statistic in (WIDE, None), (HALF, "float32"):
            returns = None, *[statistic] * (1 + is_additive)
            cases = forward.using(dtypes=dtypes, returns=returns, gradient=is_small)
            # A mask's gradient, and a second one, go block by block: seconds on a long axis.
            cases = cases.using(derive=not is_additive and dtypes is WIDE)
            (cases.using(quick=True) if is_tiled and dtypes is WIDE else cases).add(
                *inputs, **attrs
            )
        before = (
            normal(*shape[:-1], value_size),
            kit.uniform(*shape[:-1], low=5, high=6),
            normal(*shape[:-1]),
        )
        backward.using(gradient=is_small, derive=False).add(*before, *inputs, **attrs)
        if is_small:
            backward.using(gradient=False, dtypes=["float32"]).add(*before, *inputs, **attrs)
        if is_additive:
            of_mask.using(gradient=is_small, derive=False).add(*before, *inputs, **attrs)
    for length in 3, 17:
        rows = normal(length, 4), normal(5, 4), normal(5, 4)
        forward.using(gradient=False).add(*rows, causal=True, offset=-2, empty_rows=np.nan)
    q, k = normal(2, 4, 3, 8), normal(2, 2, 5, 8)
    for wrong in (2, 3, 5, 8), (1, 2, 5, 8), (2, 2, 5, 4), (2, 5, 8):
        forward.refuses(q, normal(*wrong), normal(*wrong))
    forward.refuses(q, k, normal(2, 2, 4, 8)).refuses(q, k, k, np.ones((5, 3), bool))
    forward.refuses(q, k, k, int32([1])).refuses(q, k, k, None, int32([0, 1, 2]))
    for wrong_attrs in {"window": 0}, {"dropout": 0.5}, {"scale": np.nan}, {"offset": 2**31}:
        forward.refuses(q, k, k, **wrong_attrs)
    of_mask.refuses(q, normal(2, 4, 3), normal(2, 4, 3), q, k, k)


def _delta(kit: "Kit") -> None:
    delta = kit.kernel("kernelry.AttentionDelta", references.attention_delta, dtypes=WIDE)
    for shape in (2, 3, 4), (19, 40), (3, 5), (0, 8):
        for cases in delta, delta.using(dtypes=HALF, returns=["float32"]):
            cases.add(kit.normal(*shape), kit.normal(*shape), kit.normal(*shape[:-1]))
    delta.refuses(kit.normal(2, 4), kit.normal(2, 4), kit.normal(4))


def _packed(kit: "Kit") -> None:
    kit.kernel("SplitQKV", references.split_qkv).add(kit.normal(2, 5, 3, 2, 3))
    forward = kit.kernel("CausalAttention", references.causal_attention, dtypes=WIDE)
    half = forward.using(dtypes=HALF, returns=(None, "float32"))
    backward = kit.kernel("CausalAttentionGrad", references.causal_attention_grad)
    calls: list[tuple[tuple[int, ...], dict[str, float]]] = [
        ((2, 5, 2, 4), {}),
        ((1, 19, 2, 8), {"dropout": 0.3, "scale": 0.2}),
        ((1, 3, 1, 5), {}),
        ((1, 1, 1, 4), {}),
        ((0, 3, 1, 4), {}),
        ((1, 133, 2, 64), {"dropout": 0.1}),
        ((2, 70, 1, 40), {}),
        ((2, 64, 3, 32), {}),
        ((2, 70, 2, 64), {}),
        ((1, 40, 1, 128), {}),
    ]
    for shape, attrs in calls:
        qkv, key = kit.normal(*shape[:2], 3, *shape[2:]), KEY if "dropout" in attrs else None
        for cases in forward, half:
            cases.using(gradient=shape[1] < 20).add(qkv, key, **attrs)
        statistics = kit.uniform(*shape[:3], low=3, high=4), kit.normal(*shape[:3])
        inputs = kit.normal(*shape), qkv, *statistics, key
        backward.using(gradient=shape[1] < 6).add(*inputs, **attrs)
    late_nan = np.ones((1, 2, 3, 1, 16))
    late_nan[0, 1, 1] = np.nan
    for cases in forward, half:
        cases.using(gradient=False).add(kit.values(late_nan))
    forward.refuses(kit.normal(1, 3, 3, 1, 4), scale=-np.inf)
    # A weight that overflows gives infinities, and no infinity less another.
    ones, statistic = kit.values(np.ones((1, 1, 3, 1, 4))), kit.values([[[1]]])
    overflowing = kit.values(np.ones((1, 1, 1, 4))), ones, statistic, statistic
    backward.using(gradient=False, dtypes=["float16"]).add(*overflowing, scale=100.0)
    forward.refuses(kit.normal(1, 3, 2, 1, 4)).refuses(kit.normal(1, 3, 3, 1, 4), dropout=0.5)


def _cache(kit: "Kit") -> None:
    append = kit.kernel("AppendToCache", references.append_to_cache)
    attend = kit.kernel("CachedAttention", references.cached_attention)
    qkv, cache = kit.normal(2, 2, 3, 2, 4), kit.normal(2, 5, 2, 2, 4)
    for position in 2, 0, 4, -1:
        append.add(cache, qkv, int32(position))
        attend.add(qkv, cache, int32(position))
    attend.add(kit.normal(1, 1, 3, 1, 3), kit.normal(1, 4, 2, 1, 3), int32(2), scale=0.3)
    long = attend.using(gradient=False)
    long.add(kit.normal(1, 1, 3, 2, 24), kit.normal(1, 300, 2, 2, 24), int32(277))
    long.add(kit.normal(2, 21, 3, 2, 8), kit.normal(2, 50, 2, 2, 8), int32(13))
    append.refuses(kit.normal(2, 1, 2, 2, 4), qkv, int32(0))
    attend.refuses(qkv, kit.normal(2, 5, 2, 2, 8), int32(0))
