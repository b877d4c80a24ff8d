"""What a checkpoint holds: a versioned JSON record, and tensors in safetensors files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import kernelry as kr
from kernelry_nn.decoder.adapters import add_adapters
from kernelry_nn.decoder.config import DecoderConfig
from kernelry_nn.decoder.model import Decoder
from kernelry_nn.decoder.stored import StoredTensor, held, in_memory
from kernelry_nn.errors import CheckpointError
from kernelry_nn.gpt import GPT, GPTConfig
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.modules.module import load_variables
from kernelry_nn.storage.bases import Base, unusable
from kernelry_nn.storage.journal import (
    BEST_WEIGHTS,
    MANIFEST,
    TOKENIZER,
    TRAINING_STATE,
    WEIGHTS,
    Journal,
    damaged,
)
from kernelry_nn.text.numbers import NumberTokenizer
from kernelry_nn.text.pretrained import PretrainedTokenizer
from kernelry_nn.text.tokenization import TOKENIZERS, Tokenizer
from kernelry_nn.training.settings import Settings

Config = TypeVar("Config")

_TOKENIZERS: dict[str, type[Tokenizer]] = TOKENIZERS | {
    PretrainedTokenizer.kind: PretrainedTokenizer,
    NumberTokenizer.kind: NumberTokenizer,
}


@dataclass(frozen=True)
class Record(Generic[Config]):
    """The part of a checkpoint that is JSON.

    Attributes:
        options: The command's choices that went into the model and the tokeniser.
        frozen: The parameters that are saved but not trained, in format 1's runs with adapters.
        data_position: How many batches have been drawn.
        base: If there is one, the files hold only what is trained.
    """

    model: Config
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
    base: Base | None = None

    @property
    def is_decoder(self) -> bool:
        """Whether the model is a `Decoder`, and not a `GPT`."""
        return isinstance(self.model, DecoderConfig)

    @property
    def version(self) -> int:
        """The first format that can hold it, so that older releases open all that they can."""
        return 2 if self.is_decoder or self.base or self.settings.precision == "bfloat16" else 1


def _held(variables: Mapping[str, kr.Variable]) -> dict[str, StoredTensor]:
    return {name: held(variable) for name, variable in variables.items()}


def serialize(tensors: Mapping[str, StoredTensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file."""
    # The library writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.asarray(x.read(), order="C") for name, x in tensors.items()}
    return safetensors.numpy.save(arrays, metadata)


class Checkpoint:
    """The checkpoint in a folder. Every file is checked against its digest as it is read."""

    def __init__(self, journal: Journal, record: Record[Any]) -> None:
        self.journal, self.record = journal, record

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Reads the record. Raises `CheckpointError` if it is missing or damaged."""
        journal = Journal.open(folder)
        match journal.record:
            case {"model": {"family": _}}:
                kind: Any = Record[DecoderConfig]
            case _:
                kind = Record[GPTConfig]
        try:
            return cls(journal, msgspec.convert(journal.record, kind))
        except (msgspec.ValidationError, kr.InvalidArgumentError) as error:
            raise damaged(folder / MANIFEST, error) from error

    def load_model(self, *, best: bool = False, base: GPT | Decoder | None = None) -> LanguageModel:
        """The latest model, or the one with the best validation loss, on the active backend.

        Adapters are put on `base`.
        """
        if best and BEST_WEIGHTS not in self.journal:
            raise CheckpointError(f"{self.journal.folder} was never validated, so it has no best")
        name = BEST_WEIGHTS if best else WEIGHTS
        try:
            tokenizer = _TOKENIZERS[self.record.tokenizer].from_json(
                self.journal.read(TOKENIZER).decode()
            )
        except (KeyError, ValueError) as error:
            raise damaged(self.journal.folder / TOKENIZER, error) from error
        try:
            arrays = self._tensors(name)
            model = self._whole(arrays) if base is None else self._adapted(base, arrays)
        except kr.InvalidArgumentError as error:
            raise damaged(self.journal.folder / name, error) from error
        if isinstance(tokenizer, PretrainedTokenizer):
            tokenizer.fit_to(model.config.vocabulary)
        return LanguageModel(model, tokenizer, self.record.chat)

    def _whole(self, arrays: Mapping[str, NDArray[Any]]) -> GPT | Decoder:
        if self.record.is_decoder:
            tensors = {name: in_memory(x) for name, x in arrays.items()}
            return Decoder.from_tensors(self.record.model, tensors)
        gpt = GPT.from_arrays(self.record.model, arrays)
        for prefix, module in gpt.modules():
            module.trainable = f"{prefix}weight" not in self.record.frozen
        return gpt

    def _adapted(self, model: GPT | Decoder, arrays: Mapping[str, NDArray[Any]]) -> GPT | Decoder:
        assert self.record.base is not None
        rank, random = self.record.base.rank, np.random.default_rng(0)
        if isinstance(model, GPT):
            model.add_lora(rank, random)
        else:
            add_adapters(model, rank, random)
        if self.record.model.vocabulary > model.config.vocabulary:
            model.grow_vocabulary(self.record.model.vocabulary, random)
            model.tokens.trainable = True
        if model.config != self.record.model:
            problem = "has changed: its settings are not those that it had"
            raise unusable(self.journal.folder, self.record.base.source, problem)
        load_variables(model.parameters(trainable_only=True), arrays)
        return model

    def load_state(self, state: Mapping[str, kr.Variable]) -> None:
        """Restores a trainer's state."""
        try:
            load_variables(state, self._tensors(TRAINING_STATE))
        except kr.InvalidArgumentError as error:
            raise damaged(self.journal.folder / TRAINING_STATE, error) from error

    def save(
        self, record: Record[Any], model: LanguageModel, state: Mapping[str, kr.Variable]
    ) -> None:
        """Replaces the checkpoint, all at once or not at all."""

        def files() -> Iterator[tuple[str, bytes]]:
            if TOKENIZER not in self.journal:
                yield TOKENIZER, model.tokenizer.to_json().encode()
            yield TRAINING_STATE, serialize(_held(state))
            if record.is_decoder and not record.base:
                weights = serialize(model.model.tensors())
            else:
                weights = serialize(_held(model.model.parameters(trainable_only=bool(record.base))))
            yield WEIGHTS, weights
            if record.best_step == record.step:
                yield BEST_WEIGHTS, weights

        fields = msgspec.to_builtins(record)
        if record.base is None:
            del fields["base"]
        self.journal.commit(fields, files(), record.version)
        self.record = record

    def _tensors(self, name: str) -> dict[str, NDArray[Any]]:
        try:
            return safetensors.numpy.load(self.journal.read(name))
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise damaged(self.journal.folder / name, error) from error
