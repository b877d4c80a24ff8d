"""Running a schedule on a backend.

With the shapes of the feeds given, shape arithmetic and branches on it are folded, and the
remaining steps are recorded by `kr.jit`. Most are then one stage. A step that needs a value
from the device, such as a computed branch condition, ends a stage; the next one is recorded for
that value, and found again by it. Loops are unrolled into the recording, unless their
condition is such a value; each pass is then a stage. A long loop is not recorded at all.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping

from kernelry_graph.runtime.evaluation import evaluate
from kernelry_graph.runtime.placement import Placement
from kernelry_graph.runtime.schedule import UNRECORDED, Schedule
from kernelry_graph.runtime.stages import Recording, Stage
from kernelry_graph.runtime.values import Key, Value
from kernelry_graph.runtime.walks import Point, Unrecorded, Walk, contents, point_at, read_for

MAX_RECORDINGS = 64  # For each stage of a schedule; the least recently used go first.
# With more steps, recording costs far more than one run, and a decoder never repeats a shape.
_MANY_STEPS = 100


class Executor:
    """A schedule on one backend, with its recent stages.

    With `expects_lengths`, the first run also prepares for feeds of other lengths.
    """

    def __init__(self, schedule: Schedule, placement: Placement, expects_lengths: bool) -> None:
        self._schedule, self._placement = schedule, placement
        self._stages: OrderedDict[Hashable, Stage] = OrderedDict()
        self._depth = 1
        self._first_lengths: Hashable = None
        self._is_large = len(schedule.steps) > _MANY_STEPS
        # A run whose results are dropped only pays where it compiles, and must draw no numbers.
        self._prepares = (
            self._is_large
            and not placement.backend.compiles_stepwise
            and all(step.action.folds for step in schedule.steps)
        )
        self._rehearses = self._prepares and expects_lengths
        self._lock = threading.Lock()

    def _recording(self, lengths: Hashable) -> Recording:
        """A model meets few batch sizes, which are worth waiting for, but many lengths."""
        if self._first_lengths is None or not self._is_large:
            return Recording.AT_ONCE
        if self._prepares and lengths != self._first_lengths:
            return Recording.IN_BACKGROUND
        return Recording.WHEN_REPEATED

    def _stage(self, key: Hashable, start: Point, lengths: Hashable) -> Stage:
        with self._lock:
            if key not in self._stages:
                walk = Walk(self._schedule, self._placement, start)
                self._stages[key] = Stage(walk, self._recording(lengths))
                if len(self._stages) > MAX_RECORDINGS * self._depth:
                    self._stages.popitem(last=False)
            self._stages.move_to_end(key)
            return self._stages[key]

    def run(self, feeds: Mapping[Key, Value]) -> list[Value]:
        """Return the schedule's results. The feeds are tensors, or lists of them."""
        schedule = self._schedule
        start, tensors = point_at(schedule, 0, feeds)
        history: Hashable = tuple(map(contents, start.known.values()))
        known = schedule.constants | start.known if start.known else schedule.constants
        start = start._replace(known=known)
        lengths = tuple(each.shape[1:] for each in tensors)
        for depth in itertools.count(1):
            self._depth = max(self._depth, depth)
            stage = self._stage((history, *(each.meta for each in tensors)), start, lengths)
            results = stage.run(*tensors)
            if self._rehearses and self._first_lengths is None:
                stage.rehearse(tensors)
            position, values = stage.walk.end.position, stage.walk.end.values(results)
            if position == len(schedule.steps):
                break
            if UNRECORDED in values:
                position = Unrecorded(self._placement).leave_loops(schedule, position, values)
                start, tensors = point_at(schedule, position, values)
                found = {
                    key: value
                    for key, value in start.known.items()
                    if value is not schedule.constants.get(key)
                }
                history = (stage.identity, start.live, *found, *map(contents, found.values()))
                continue
            step = schedule.steps[position]
            found = read_for(step, values)
            if step.action.reads_values:
                found |= evaluate(step, values | found, stage.walk)
            history = (stage.identity, *map(contents, found.values()))
            values |= found
            if step.action.reads_values:
                position = schedule.after(position, values)
            start, tensors = point_at(schedule, position, values)
        if self._first_lengths is None:
            self._first_lengths = lengths
        return [values[key] for key in schedule.results]
