"""A portable kernel as the conformance kit runs it in NumPy, under the sanitiser."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import kernelry as kr
from kernelry_portable.planning.execution import Planned
from kernelry_portable.planning.passes import Target
from kernelry_portable.runtime.backend import ShaderRuntime

# Far more than any GPU has, so that a kernel for a larger one than this machine's is checked too.
_AMPLE = {"group_size": 1 << 12, "group_shape": (1 << 12, 1 << 12, 64), "shared_bytes": 1 << 24}


class Sanitising(NamedTuple):
    """The backend to plan for, and the estimated seconds past which a call is declined."""

    backend: kr.Backend
    most_seconds: float

    def plan(
        self,
        plan_for: Callable[[kr.KernelCall, Target], Planned],
        call: kr.KernelCall,
        numpy: Target,
    ) -> Planned:
        """Plan within the backend's limits, or else within wider ones."""
        from kernelry_portable.evaluator import estimate_seconds

        call, reasons = replace(call, backend=self.backend, cache={}), []
        for target in self._targets(replace(numpy, locate=True)):
            try:
                planned = plan_for(call, target)
            except kr.Declined as reason:
                reasons.append(str(reason))
                continue
            if sum(estimate_seconds(each.program) for each in planned.launches) > self.most_seconds:
                raise kr.Declined("the case is too large for the sanitiser")
            return planned
        raise kr.Declined(reasons[-1])

    def _targets(self, typical: Target) -> Iterator[Target]:
        if isinstance(self.backend, ShaderRuntime):
            yield replace(typical, limits=self.backend.limits)
        yield typical
        yield replace(typical, limits=replace(typical.limits, **_AMPLE))  # type: ignore[arg-type]
