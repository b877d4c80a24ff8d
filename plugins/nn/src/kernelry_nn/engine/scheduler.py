"""Which request has which slot, and what the device does next. One thread calls all of it."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import kernelry as kr
from kernelry_nn.engine.batch import Batch, draw
from kernelry_nn.engine.requests import Request
from kernelry_nn.engine.steps import Steps
from kernelry_nn.errors import CheckpointError
from kernelry_nn.sampling import Sampling
from kernelry_nn.text.prefixes import common_length

_Unread = tuple[Iterable[Request], Callable[[], Any]]


class Scheduler:
    """Alternates some tokens of prompts with a step of all the requests that are past theirs."""

    def __init__(self, steps: Steps, slots: int, vocabulary: int) -> None:
        self.steps, self._vocabulary = steps, vocabulary
        self.waiting: list[Request] = []
        sizes = [1 << n for n in range((slots - 1).bit_length())] + [slots]
        # One jitted function for all sizes would warn of its many recordings.
        self._draws = {rows: kr.jit(draw) for rows in sizes}
        # The tokens that each free slot still holds, from the least recently used.
        self._free: dict[int, list[int]] = {slot: [] for slot in range(slots)}
        self._prompting: tuple[int, Request, int] | None = None
        self._running: dict[int, Request] = {}
        self._batch: Batch | None = None
        self._unread: collections.deque[_Unread] = collections.deque()

    @property
    def requests(self) -> list[Request]:
        """All that have come and not yet left."""
        return [*self._running.values(), *(self._prompting or ())[1:2], *self.waiting]

    def advance(self) -> None:
        """Does one turn's work."""
        self._release()
        # Short prompts join together, since each change of the batch makes the device wait.
        room = self.steps.chunks[-1]
        while room > 0:
            if self._prompting is None and self.waiting and self._free:
                self._admit(self.waiting.pop(0))
            if self._prompting is None:
                break
            room -= self._feed(*self._prompting)
        batch = self._batch
        if batch is None or not batch.steps_left or batch.members != self._running:
            self._read(0)
            self._release()
            batch = self._batch = self._batch_of(self._running) if self._running else None
        if batch is not None:
            # The device starts on this step while the host waits for the one before.
            self._unread.append((batch.members.values(), batch.step(self.steps).start_read()))
            self._read(1)

    def warming(self) -> Iterator[object]:
        """Records each size of chunk and of batch, in no slot, with a pause after each."""
        for size in self.steps.chunks:
            yield self.steps.feed(-1, 0, [0] * size)
        for rows, drawer in self._draws.items():
            for sampling in Sampling(), Sampling(repetition_penalty=2):
                members = {-1: Request([0], 1, sampling, frozenset(), None)}
                yield Batch(members, rows, self._vocabulary, drawer).step(self.steps)
        kr.synchronize()

    def _batch_of(self, members: dict[int, Request]) -> Batch:
        rows = next(size for size in self._draws if size >= len(members))
        return Batch(members, rows, self._vocabulary, self._draws[rows])

    def _admit(self, request: Request) -> None:
        """Takes the slot that holds most of the prompt, unless more there would be lost."""
        # The last token always runs, for its logits.
        start = request.prompt[:-1]
        shared = {slot: common_length(held, start) for slot, held in self._free.items()}
        slot = max(shared, key=lambda n: shared[n] * (2 * shared[n] >= len(self._free[n])))
        del self._free[slot]
        request.reused = shared[slot]
        self._prompting = slot, request, shared[slot]

    def _feed(self, slot: int, request: Request, done: int) -> int:
        """Queues a chunk of a prompt, and gives its number of tokens."""
        taken, logits = self.steps.feed(slot, done, request.prompt[done:])
        self._prompting = slot, request, done + taken
        if done + taken == len(request.prompt):
            self._prompting, self._running[slot] = None, request
            alone = self._batch_of({slot: request})
            self._unread.append(([request], alone.draw(logits).start_read()))
        elif not self._running:
            kr.synchronize()  # A long prompt that was queued whole could not be cancelled.
        return taken

    def _read(self, left: int) -> None:
        """Hands out the tokens of all but the last `left` steps."""
        while len(self._unread) > left:
            requests, read = self._unread.popleft()
            for request, token in zip(requests, read().tolist(), strict=False):
                if request.finish is not None or request._is_cancelled:
                    continue
                if token < 0:
                    problem = "the model's logits are not finite: its weights are damaged"
                    request._end("error", CheckpointError(problem))
                else:
                    request._add(token)

    def _release(self) -> None:
        """Ends what was cancelled, and frees the slots of what has ended."""
        for request in self.requests:
            if request._is_cancelled:
                request._end("cancelled")
        self.waiting = [each for each in self.waiting if each.finish is None]
        if self._prompting is not None and self._prompting[1].finish is not None:
            (slot, request, done), self._prompting = self._prompting, None
            self._free[slot] = request.prompt[:done]
        for slot, request in list(self._running.items()):
            if request.finish is not None:
                del self._running[slot]
                # Only a stop token shows that the token before it has run.
                ran = request.tokens if request.finish == "stop" else request.tokens[:-1]
                self._free[slot] = [] if request.error else request.prompt + ran
