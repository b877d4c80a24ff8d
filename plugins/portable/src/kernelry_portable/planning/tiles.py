"""Makes the body of a tile kernel that of a group kernel, which is planned and fused as any."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelry_portable.language.builder import current, mistake
from kernelry_portable.language.groups import Group
from kernelry_portable.language.ir import Block
from kernelry_portable.language.tiles.lowering import Lowering
from kernelry_portable.language.tiles.survey import Survey
from kernelry_portable.language.tiles.tracing import trace_tiles
from kernelry_portable.planning.passes import Pass, Target
from kernelry_portable.planning.tracing import Tracer, call_body, definition_line


def for_threads(work: Pass, target: Target, threads: int | None) -> Pass:
    """Return the group pass for a pass on tiles, with these threads or as many as suit it."""
    limits = target.limits
    if work.is_empty or not limits.workgroups:
        return work

    def body(*arguments: Any, **keywords: Any) -> None:
        if call_body(work.body, *arguments, **keywords) is not None:
            raise mistake(
                "a tile kernel writes its outputs and returns nothing", definition_line(work.body)
            )

    def with_nodes(action: Callable[[Block, bool, Group], None]) -> Pass:
        @functools.wraps(work.body)
        def group_body(group: Group, *tensors: Any, **keywords: Any) -> None:
            action(
                *trace_tiles(current(), body, work.groups, group.count, tensors, keywords), group
            )

        return replace(work, body=group_body)

    traced: list[tuple[Block, bool]] = []
    Tracer(with_nodes(lambda nodes, as_such, _: traced.append((nodes, as_such))), target).group()
    ((nodes, stays_whole),) = traced
    if stays_whole:
        return with_nodes(_adopt)
    survey, most = Survey(nodes), min(limits.group_size, limits.group_shape[0])
    vectors = limits.vector_lanes, limits.vector_registers
    layout = survey.choose_layout(target.fragments, target.proven, most, threads, vectors)
    room = max(limits.shared_bytes, layout.fragments.shared_bytes if layout.fragments else 0)

    def lower(nodes: Block, _: bool, group: Group) -> None:
        current().root.shared_bytes = room
        Lowering(Survey(nodes), layout, group.count, room).block(nodes)

    return replace(with_nodes(lower), threads=layout.threads)


def _adopt(nodes: Block, *_: object) -> None:
    root = current().root
    root.nodes, root.has_tiles = nodes.nodes, True
