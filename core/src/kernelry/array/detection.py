"""Selection among overlapping boxes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from kernelry.engine.dispatch import dispatch_many

if TYPE_CHECKING:
    from kernelry.engine.tensor import Tensor

__all__ = ["non_max_suppression"]


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_size: int,
    *,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
    soft_nms_sigma: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return the indices and scores of the best boxes that do not overlap too much.

    A box is ``(y1, x1, y2, x2)``. It is dropped if its intersection over union with a better one
    exceeds ``iou_threshold``; a positive ``soft_nms_sigma`` also lowers its score for a smaller
    overlap. The result's size depends on the values, so this runs on the host.

    >>> import kernelry as kr
    >>> boxes = kr.asarray([[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3]])
    >>> kr.non_max_suppression(boxes, kr.asarray([0.8, 0.9, 0.1]), 10)[0].numpy().tolist()
    [1, 2]
    """
    attrs = {
        "max_output_size": max_output_size,
        "iou_threshold": iou_threshold,
        "score_threshold": score_threshold,
        "soft_nms_sigma": soft_nms_sigma,
    }
    indices, kept_scores = dispatch_many("NonMaxSuppressionV5", (boxes, scores), attrs)
    return indices, kept_scores
