"""Conversations in the `messages` form, with the loss on the assistant's turns only."""

import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelry_fused import IGNORED_LABEL
from kernelry_nn.errors import TextError
from kernelry_nn.text.batches import Batch
from kernelry_nn.text.corpus import TextFiles, fingerprint_of
from kernelry_nn.text.messages import EXAMPLE, UNLEARNT, Message, parse_chat
from kernelry_nn.text.pretrained import PretrainedTokenizer
from kernelry_nn.text.reading import clean, read_pieces
from kernelry_nn.text.templated import templated_rows
from kernelry_nn.text.tokenization import Tokenizer, require_unicode

_NOT_BLANK = re.compile(r"\S")
_LIKE_JSON = re.compile(r"""[\s\[]*\{\s*["']""")

# What ends a reply for a tokeniser that has no end token.
END_OF_REPLY = "\n\n"


class _TextRecords(TextFiles):
    """The "text" of each record of some files, with a blank line after it."""

    def __iter__(self) -> Iterator[str]:
        for path in self.paths:
            for place, record in _records(path, "".join(read_pieces(path, self.encoding))):
                if (text := _text_of(record)) is None:
                    raise TextError(f'{path}, {place}: there is no "text", as the first record has')
                require_unicode(text)
                yield clean(text) + END_OF_REPLY


def _text_of(record: object) -> str | None:
    match record:
        case {"text": str(text), **rest} if "messages" not in rest:
            return text
    return None


def read_lessons(path: Path, encoding: str | None = None) -> list[list[Message]] | TextFiles:
    """Conversations, or plain text. A file's name or its start says whether it is JSON."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow"):
        raise TextError(f"{path} is a table; give plain text, or lines like {EXAMPLE}")
    is_named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not is_named and not _LIKE_JSON.match(next(read_pieces(path, encoding))):
        return TextFiles([path], encoding)
    _, first = next(_records(path, "".join(read_pieces(path, encoding))), ("", None))
    return read_chats(path, encoding) if _text_of(first) is None else _TextRecords([path], encoding)


def read_chats(path: Path, encoding: str | None = None) -> list[list[Message]]:
    """The conversations of a JSON Lines file or a JSON array that have a reply to learn.

    `TextError` names a faulty one, and a logged warning the fields that play no part.
    """
    chats = []
    unused: set[str] = set()
    for place, record in _records(path, "".join(read_pieces(path, encoding))):
        try:
            chat = parse_chat(record, unused)
        except (ValueError, RecursionError) as error:
            raise TextError(f"{path}, {place}: {error}") from error
        if any(role == "assistant" for role, _ in chat):
            chats.append(chat)
    if not chats:
        raise TextError(f'{path} has nothing to learn: every assistant turn has a "weight" of 0')
    if unused:
        names = ", ".join(map(repr, sorted(unused)[:20]))
        logging.getLogger(__name__).warning("%s: training ignores the fields %s", path, names)
    return chats


def _records(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """The JSON values of a text, however they are spread over lines, and the items of arrays."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise TextError(
                f"{path}, line {line}: what begins here is not valid JSON ({error}); each line "
                f"should be one conversation, like {EXAMPLE}"
            ) from error
        if isinstance(record, list) and record:
            place = f"line {line}, " if line > 1 else ""
            yield from ((f"{place}item {number}", each) for number, each in enumerate(record, 1))
        else:
            yield f"line {line}", record


def fingerprint_of_chats(chats: Sequence[Sequence[Message]]) -> str:
    """A digest of the roles and contents, whatever else the file held."""
    return fingerprint_of(json.dumps(chat) for chat in chats)


def _heading(role: str) -> str:
    return "Assistant:" if role == UNLEARNT else f"{role.capitalize()}:"


def chat_prompt(question: str) -> str:
    r"""The text after which a fine-tuned model writes its reply.

    >>> chat_prompt("Hello")
    'User: Hello\nAssistant:'
    """
    return f"{_heading('user')} {question}\n{_heading('assistant')}"


def until_end_of_reply(pieces: Iterable[str]) -> Iterator[str]:
    """Streamed text, up to the blank line that ends a reply where there is no end token."""
    text = ""
    for piece in pieces:
        text = text[-len(END_OF_REPLY) :] + piece
        if END_OF_REPLY in text:
            return
        yield piece


def characters_of(chats: Sequence[Sequence[Message]]) -> str:
    """Every character that training on these conversations has to spell."""
    turns = (_heading(role) + content for chat in chats for role, content in chat)
    return "".join(set(chat_prompt("") + END_OF_REPLY).union(*turns))


def encode_chat(chat: Sequence[Message], tokenizer: Tokenizer) -> Batch:
    """One row of inputs and targets, where only the replies to learn and their ends are targets."""
    end = [tokenizer.end_token] if tokenizer.end_token is not None else None
    tokens: list[int] = []
    labels: list[int] = []
    context = ""
    for role, content in chat:
        if role not in ("assistant", UNLEARNT):
            context += f"{_heading(role)} {content}\n"
            continue
        given = tokenizer.encode(context + _heading(role)).tolist()
        reply = tokenizer.encode(f" {content}").tolist()
        reply += end or tokenizer.encode(END_OF_REPLY).tolist()
        tokens += given + reply
        if role == "assistant":
            labels += [IGNORED_LABEL] * (len(tokens) - len(labels) - len(reply)) + reply
        context = ""
    return Batch(np.array(tokens[: len(labels) - 1], np.int32), np.array(labels[1:], np.int32))


def _rows(chat: Sequence[Message], tokenizer: Tokenizer, variables: dict[str, Any]) -> list[Batch]:
    if isinstance(tokenizer, PretrainedTokenizer):
        return list(templated_rows(chat, tokenizer, **variables))
    return [encode_chat(chat, tokenizer)]


class Chats:
    """Conversations as padded rows. Of ten or more, every tenth is held out.

    One that is longer than `context` becomes several rows, and counts in `cut`. A tokeniser's own
    chat template spells them if it has one, and is given `variables`.
    """

    def __init__(
        self,
        chats: Sequence[Sequence[Message]],
        tokenizer: Tokenizer,
        context: int,
        **variables: Any,
    ) -> None:
        self.fingerprint = fingerprint_of_chats(chats)
        self._training: list[Batch] = []
        self._validation: list[Batch] = []
        self.cut = 0
        for number, chat in enumerate(chats, 1):
            try:
                whole = _rows(chat, tokenizer, variables)
            except TextError as error:
                start = next((text for role, text in chat if role == "user"), chat[0].content)
                raise TextError(f"conversation {number} ({start!r:.60}): {error}") from error
            self.cut += any(len(row.inputs) > context for row in whole)
            rows = self._training if number % 10 else self._validation
            rows.extend(part for row in whole for part in _cut_to_context(row, context))
        self._length = max(len(row.inputs) for row in self._training + self._validation)

    @property
    def training_rows(self) -> int:
        """The number of rows in one pass over the training conversations."""
        return len(self._training)

    def training_batch(self, seed: int, position: int, size: int) -> Batch:
        rows: list[Batch] = []
        for draw in range(position * size, (position + 1) * size):
            epoch, place = divmod(draw, self.training_rows)
            if place == 0 or not rows:
                order = np.random.default_rng([seed, epoch]).permutation(self.training_rows)
            rows.append(self._training[order[place]])
        return self._padded(rows, size)

    def validation_batches(self, size: int, limit: int) -> Iterator[Batch]:
        for number in range(min(limit, math.ceil(len(self._validation) / size))):
            yield self._padded(self._validation[number * size : (number + 1) * size], size)

    def _padded(self, rows: Sequence[Batch], size: int) -> Batch:
        inputs = np.zeros((size, self._length), np.int32)
        targets = np.full((size, self._length), IGNORED_LABEL, np.int32)
        for number, row in enumerate(rows):
            inputs[number, : len(row.inputs)] = row.inputs
            targets[number, : len(row.targets)] = row.targets
        return Batch(inputs, targets)


def _cut_to_context(row: Batch, context: int) -> Iterator[Batch]:
    """Cuts from the end, so that the last reply keeps as much of its question as fits."""
    for end in range(len(row.inputs), 0, -context):
        part = slice(max(end - context, 0), end)
        if (row.targets[part] != IGNORED_LABEL).any():
            yield Batch(row.inputs[part], row.targets[part])
