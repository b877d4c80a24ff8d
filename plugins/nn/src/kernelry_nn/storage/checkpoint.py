"""What a checkpoint holds: a versioned JSON record, and tensors in safetensors files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import kernelry as kr
from kernelry_nn.errors import CheckpointError
from kernelry_nn.gpt import GPT, GPTConfig
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.modules.module import load_variables
from kernelry_nn.storage.journal import (
    BEST_WEIGHTS,
    MANIFEST,
    TOKENIZER,
    TRAINING_STATE,
    WEIGHTS,
    Journal,
    damaged,
)
from kernelry_nn.text.tokenization import TOKENIZERS
from kernelry_nn.training.settings import Settings


@dataclass(frozen=True)
class Record:
    """The part of a checkpoint that is JSON.

    Attributes:
        options: The command's choices that went into the model and the tokeniser.
        frozen: The parameters that are not trained.
        data_position: How many batches have been drawn.
    """

    model: GPTConfig
    tokenizer: str
    chat: bool
    settings: Settings
    options: dict[str, Any]
    frozen: list[str]
    data_fingerprint: str
    step: int = 0
    data_position: int = 0
    best_step: int | None = None
    best_loss: float | None = None


def _serialize(variables: Mapping[str, kr.Variable]) -> bytes:
    # The library writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.asarray(x.numpy(), order="C") for name, x in variables.items()}
    return safetensors.numpy.save(arrays)


class Checkpoint:
    """The checkpoint in a folder. Every file is checked against its digest as it is read."""

    def __init__(self, journal: Journal, record: Record) -> None:
        self.journal, self.record = journal, record

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Reads the record. Raises `CheckpointError` if it is missing or damaged."""
        journal = Journal.open(folder)
        try:
            return cls(journal, msgspec.convert(journal.record, Record))
        except (msgspec.ValidationError, kr.InvalidArgumentError) as error:
            raise damaged(folder / MANIFEST, error) from error

    def load_model(self, *, best: bool = False) -> LanguageModel:
        """The latest model, or the one with the best validation loss, on the active backend."""
        if best and BEST_WEIGHTS not in self.journal:
            raise CheckpointError(f"{self.journal.folder} was never validated, so it has no best")
        name = BEST_WEIGHTS if best else WEIGHTS
        try:
            tokenizer = TOKENIZERS[self.record.tokenizer].from_json(
                self.journal.read(TOKENIZER).decode()
            )
        except (KeyError, ValueError) as error:
            raise damaged(self.journal.folder / TOKENIZER, error) from error
        try:
            gpt = GPT.from_arrays(self.record.model, self._tensors(name))
        except kr.InvalidArgumentError as error:
            raise damaged(self.journal.folder / name, error) from error
        for prefix, module in gpt.modules():
            module.trainable = f"{prefix}weight" not in self.record.frozen
        return LanguageModel(gpt, tokenizer, self.record.chat)

    def load_state(self, state: Mapping[str, kr.Variable]) -> None:
        """Restores a trainer's state."""
        try:
            load_variables(state, self._tensors(TRAINING_STATE))
        except kr.InvalidArgumentError as error:
            raise damaged(self.journal.folder / TRAINING_STATE, error) from error

    def save(self, record: Record, model: LanguageModel, state: Mapping[str, kr.Variable]) -> None:
        """Replaces the checkpoint, all at once or not at all."""

        def files() -> Iterator[tuple[str, bytes]]:
            if TOKENIZER not in self.journal:
                yield TOKENIZER, model.tokenizer.to_json().encode()
            yield TRAINING_STATE, _serialize(state)
            weights = _serialize(model.gpt.parameters())
            yield WEIGHTS, weights
            if record.best_step == record.step:
                yield BEST_WEIGHTS, weights

        self.journal.commit(msgspec.to_builtins(record), files())
        self.record = record

    def _tensors(self, name: str) -> dict[str, NDArray[Any]]:
        try:
            return safetensors.numpy.load(self.journal.read(name))
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise damaged(self.journal.folder / name, error) from error
