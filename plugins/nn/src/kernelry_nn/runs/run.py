"""A training run that lives in a folder, and can be stopped and resumed at any moment."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import kernelry as kr
from kernelry_nn.decoder.capacity import device_bytes, size_in_words
from kernelry_nn.errors import CheckpointError
from kernelry_nn.language_model import LanguageModel
from kernelry_nn.runs.folder import clear_folder
from kernelry_nn.runs.log import Entry, Log
from kernelry_nn.runs.loop import Loop
from kernelry_nn.storage.bases import Base
from kernelry_nn.storage.checkpoint import Checkpoint, Record
from kernelry_nn.storage.journal import Journal
from kernelry_nn.text.batches import Dataset
from kernelry_nn.training.settings import Settings
from kernelry_nn.training.trainer import Trainer

_FREE_TO_CHANGE = "steps", "save_every", "validate_every", "precision", "recompute"

# The loss scale halves on each skipped step, so after this many it is not the cause.
_SKIPS_TO_GIVE_UP = 50


def changed_settings(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """The settings, with those of the options that name one."""
    names = {field.name for field in fields(Settings)}
    return replace(settings, **{name: options[name] for name in names & options.keys()})


def resumed_settings(record: Record[Any], options: Mapping[str, Any]) -> Settings:
    """The saved settings with the options given now, which must not make it another run."""
    saved = asdict(record.model) | record.options | asdict(record.settings)
    for name, value in options.items():
        if name not in _FREE_TO_CHANGE and saved.get(name) != value:
            raise CheckpointError(
                f"cannot resume with {name} {value}: the run was started with {saved.get(name)}. "
                "Leave the option out, or start another run"
            )
    return changed_settings(record.settings, options)


def check_fingerprint(record: Record[Any], fingerprint: str) -> None:
    """Refuses to resume on other data."""
    if fingerprint != record.data_fingerprint:
        raise CheckpointError(
            f"cannot resume: the data has changed (its fingerprint is {fingerprint[:12]}, and was "
            f"{record.data_fingerprint[:12]}). Give the same files in the same order, or start "
            "another run"
        )


def require_room_to_train(parameters: int, advice: str) -> None:
    """Raises unless the device can hold so many float32 weights, and three times that to train."""
    if (total := device_bytes()) is not None and (needed := 16 * parameters) > total:
        raise kr.OutOfMemoryError(
            f"training {parameters:,} parameters needs at least {size_in_words(needed)}, and "
            f"{kr.get_backend()} has {size_in_words(total)}; {advice}"
        )


class Run:
    """Trains a model, validates it and saves it, in a folder that `claim_folder` has locked."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: LanguageModel,
        data: Dataset,
        settings: Settings,
        base: Base | None = None,
    ) -> None:
        """Goes on from a checkpoint whose model is `model`. At step 0 it clears the folder."""
        self.model, self.settings, self.folder = model, settings, checkpoint.journal.folder
        self.record = record = replace(checkpoint.record, settings=settings, base=base)
        self.trainer = Trainer(model.gpt, settings)
        if record.step:
            checkpoint.load_state(self.trainer.state())
        else:
            clear_folder(self.folder)
        self._checkpoint = checkpoint
        self._loop = Loop(self.trainer, data, record.step, record.data_position)
        self._log = Log(self.folder, record.step)
        self._skipped = 0
        with contextlib.suppress(OSError):
            checkpoint.journal.settle()

    @classmethod
    def start(
        cls,
        folder: Path,
        model: LanguageModel,
        data: Dataset,
        settings: Settings,
        options: Mapping[str, Any],
        base: Base | None = None,
    ) -> "Run":
        """Begins a new run in place of any in the folder. With a base, it saves only adapters."""
        record = Record(
            model.gpt.config,
            model.tokenizer.kind,
            model.chat,
            settings,
            {name: value for name, value in options.items() if not hasattr(settings, name)},
            [],
            data.fingerprint,
            base=base,
        )
        return cls(Checkpoint(Journal(folder), record), model, data, settings, base)

    @property
    def finished(self) -> bool:
        """Whether every step has been taken."""
        return self.record.step >= self.settings.steps

    def advance(self) -> list[Entry]:
        """Takes a few steps, with the validation and the checkpoint that fall due after them."""
        settings, step = self.settings, self.record.step
        next_save, next_validation = (
            min(step - step % every + every, settings.steps)
            for every in (settings.save_every, settings.validate_every)
        )
        entries = self._loop.advance(min(next_save, next_validation))
        step = self._loop.step
        self.record = replace(self.record, step=step, data_position=self._loop.position)
        if step == next_validation:
            entries[-1] = entries[-1]._replace(validation_loss=self._validate())
        self._log.append(entries)
        self._check_health(entries)
        if step in (next_save, self.record.best_step):
            self.save()
        return entries

    def save(self) -> None:
        """Writes a checkpoint, unless this step has one, and draws the loss curve."""
        saved = self._checkpoint.record
        if (self.record.step, self.record.base) != (saved.step, saved.base):
            self._checkpoint.save(self.record, self.model, self.trainer.state())
        if self.record.step:
            self._log.draw()

    def _validate(self) -> float | None:
        loss, best = self._loop.validate(), self.record.best_loss
        if loss is not None and loss < (math.inf if best is None else best):
            self.record = replace(self.record, best_step=self.record.step, best_loss=loss)
        return loss

    def _check_health(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._skipped = 0 if math.isfinite(entry.gradient_norm) else self._skipped + 1
        validation = entries[-1].validation_loss
        if self._skipped >= _SKIPS_TO_GIVE_UP or not math.isfinite(validation or 0):
            raise kr.KernelryError(
                f"training diverged: the loss or its gradient is not finite at step "
                f"{self.record.step}. Start again with a lower --learning-rate"
            )
