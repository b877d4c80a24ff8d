"""Long sums that are cut into runs, a thread each, whose results are then reduced.

That fills a device when the outputs are few, keeps every loop within the drivers' budget, and
rounds less than one long sum.
"""

from collections.abc import Callable
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.reducers import SUM, Reducer, working_dtype
from kernelry_portable.kernels.reduction import can_reduce_by_group, reduce_middle
from kernelry_portable.kernels.reduction_passes import Finish

_RUN_TRIPS = 256
_MOST_PARTIAL_RESULTS = 1 << 21


def _run(
    i: kp.Value,
    *inputs: kp.Input,
    body: Callable[..., kp.Value],
    size: int,
    count: int,
    length: int,
    keywords: dict[str, Any],
) -> kp.Value:
    run, element = divmod(i, size)
    steps = kp.range(run * length, kp.minimum(run * length + length, count), limit=length)
    return body(element, steps, *inputs, **keywords)


def in_runs(
    plan: kp.Plan,
    body: Callable[..., kp.Value],
    meta: kr.Meta,
    *arrays: kp.Array,
    count: int,
    step_trips: int = 1,
    reducer: Reducer = SUM,
    **keywords: Any,
) -> kp.Array:
    """Compute each element of ``meta`` by combining ``count`` steps of ``step_trips`` trips each.

    ``body(element, steps, *inputs, **keywords)`` loops once over ``steps``, which are some of
    ``range(count)``, and returns their combination.
    """
    if meta.size == 0 or count == 0:
        return plan.full(meta, reducer.identity(meta.dtype))
    most_runs = max(1, _MOST_PARTIAL_RESULTS // meta.size)
    length = min(count, max(1, _RUN_TRIPS // step_trips, kp.ceil_div(count, most_runs)))
    runs = kp.ceil_div(count, length)
    sizes = kp.dynamic({"size": meta.size, "count": count, "length": length})
    partial = meta if runs == 1 else kr.Meta((1, runs, meta.size), working_dtype(meta.dtype))
    result = plan.map(_run, partial, *arrays, body=body, keywords=keywords, **sizes)
    return result if runs == 1 else combine_runs(plan, result, meta, reducer)


def combine_runs(
    plan: kp.Plan, partial: kp.Array, meta: kr.Meta, reducer: Reducer = SUM
) -> kp.Array:
    """Reduce partial results, [runs, *meta.shape], to ``meta``."""
    columns = partial.reshape((1, partial.size // meta.size, meta.size))
    result = reduce_middle(plan, reducer, columns, Finish(meta.dtype), can_reduce_by_group(plan))
    return result.reshape(meta.shape)
