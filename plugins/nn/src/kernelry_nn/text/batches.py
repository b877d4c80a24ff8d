"""What training asks of its data."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kernelry_nn.text.tokenization import Tokens


class Batch(NamedTuple):
    """Rows of tokens and, for each position, the token that should follow or the ignored label."""

    inputs: Tokens
    targets: Tokens


class Dataset(Protocol):
    """Batches that depend on nothing but their arguments, so a run can resume anywhere."""

    @property
    def fingerprint(self) -> str:
        """A digest of the content, the same however the files were encoded."""

    def training_batch(self, seed: int, position: int, size: int) -> Batch:
        """The batch number `position` of the order that `seed` gives."""

    def validation_batches(self, size: int, limit: int) -> Iterator[Batch]:
        """At most `limit` batches of held-out rows, the same ones each time."""
