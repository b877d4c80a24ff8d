"""NumPy kernels: the detection family."""

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array


def _overlaps(low: Array, high: Array, chosen: int) -> Array:
    """Each box's intersection over union with the chosen one; 0 where either has no area."""
    areas = (high - low).prod(axis=1)
    sides = np.minimum(high, high[chosen]) - np.maximum(low, low[chosen])
    shared = sides.clip(min=0).prod(axis=1)
    return np.where(shared > 0, shared / (areas + areas[chosen] - shared), 0)


@kr.kernel("NonMaxSuppressionV5", "cpu")
def suppress(call: kr.KernelCall, boxes: Array, scores: Array) -> tuple[Array, Array]:
    sigma = call.attrs.get("soft_nms_sigma", 0.0)
    # Rounded like the scores, so that a score of 0.4 does not exceed a threshold of 0.4.
    least = scores.dtype.type(call.attrs["score_threshold"])
    indices = np.flatnonzero(scores > least)
    corners = boxes[indices].astype(np.float64).reshape(-1, 2, 2)
    low, high, scores = corners.min(axis=1), corners.max(axis=1), scores[indices].astype(np.float64)
    kept: list[int] = []
    kept_scores = []
    while indices.size and len(kept) < call.attrs["max_output_size"]:
        best = int(scores.argmax())
        kept.append(indices[best])
        kept_scores.append(scores[best])
        overlaps = _overlaps(low, high, best)
        if sigma:
            scores = scores * np.exp(overlaps**2 / (-2 * sigma))
        alive = (overlaps <= call.attrs["iou_threshold"]) & (scores > least)
        alive[best] = False
        indices, low, high, scores = indices[alive], low[alive], high[alive], scores[alive]
    return np.array(kept, np.int32), np.array(kept_scores, boxes.dtype)


@kr.kernel("NonMaxSuppressionV3", "cpu")
def suppress_indices(call: kr.KernelCall, boxes: Array, scores: Array) -> Array:
    return suppress(call, boxes, scores)[0]


@kr.kernel("NonMaxSuppressionV4", "cpu")
def suppress_padded(call: kr.KernelCall, boxes: Array, scores: Array) -> tuple[Array, Array]:
    indices = suppress(call, boxes, scores)[0]
    count = np.array(indices.size, np.int32)
    if call.attrs["pad_to_max_output_size"]:
        indices = np.pad(indices, (0, call.attrs["max_output_size"] - indices.size))
    return indices, count
