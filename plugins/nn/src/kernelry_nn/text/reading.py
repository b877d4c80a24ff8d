"""Reads text files as people save them, in pieces of bounded size.

Whatever the encoding, line ends and form of the accents, the same text comes out.
"""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelry_nn.errors import TextError

_BLOCK_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"\x1f\x8b": "a gzip archive",
    b"PK\x03\x04": "a zip archive or an office document",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
}
_NOT_TEXT = re.compile("[\ufeff\0\x1a]")  # byte order marks, padding, and DOS's end of file
_UP_TO_LAST_LINE_END = re.compile(r".*\n", re.DOTALL)


def clean(text: str) -> str:
    r"""The text with Unix line ends, composed accents and no byte order marks or stray NULs.

    >>> clean("\ufeffcafe\u0301\r\n")
    'café\n'
    """
    text = _NOT_TEXT.sub("", text)
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yields the cleaned text of a file, about a megabyte at a time.

    Unicode encodings are recognised. Any other has to be named, since code pages cannot be
    told apart by their bytes. A file without text raises `TextError`.
    """
    held, blank = "", True
    for block in _decoded_blocks(path, encoding):
        if block.count("\0") > 1 + len(block) // 100:
            raise TextError(
                f"{path} holds many NUL characters, so it is binary or is in another encoding; "
                "give a plain text file, or name its encoding with --encoding"
            )
        held += block
        blank = blank and not block.strip("\ufeff \t\r\n")
        if len(held) >= _BLOCK_BYTES // 4:
            cut = _safe_cut(held)
            yield clean(held[:cut])
            held = held[cut:]
    if blank:
        raise TextError(f"{path} is empty; give a file with text in it")
    yield clean(held)


def piped_lines(stream: Any) -> Iterator[str]:
    """Yields the cleaned lines of a binary stream in a Unicode encoding, as they come."""
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    encoding = _choose_encoding(Path("the input"), stream.peek(), None)
    try:
        yield from map(clean, io.TextIOWrapper(stream, encoding))
    except UnicodeError as error:
        raise TextError(f"the input is not {encoding.upper()} ({error}); save it so") from error


def _safe_cut(text: str) -> int:
    """A place near the end that parts neither a CRLF nor a letter from its accents."""
    if lines := _UP_TO_LAST_LINE_END.match(text):
        return lines.end()
    for cut in range(len(text) - 1, max(len(text) - 64, 0), -1):
        pair = text[cut - 1 : cut + 1]
        if not unicodedata.combining(pair[1]) and len(clean(pair)) == 2:
            return cut
    return len(text)


def _decoded_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or device"
        raise TextError(f"{path} is {kind}; give a text file")
    line = 1
    try:
        with path.open("rb") as file:
            block = file.read(_BLOCK_BYTES)
            encoding = _choose_encoding(path, block, encoding)
            decoder = codecs.getincrementaldecoder(encoding)()
            while block:
                text = decoder.decode(block)
                line += text.count("\n")
                yield text
                block = file.read(_BLOCK_BYTES)
            yield decoder.decode(b"", final=True)
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise TextError(
            f"{path} is not valid {error.encoding.upper()}: line {line} has the byte "
            f"0x{error.object[error.start]:02X} ({error.reason}). Save it as UTF-8, or name its "
            "encoding, such as --encoding cp1252 for the Western Windows code page"
        ) from error
    except UnicodeError as error:
        raise TextError(f"{path} cannot be read in the encoding {encoding}: {error}") from error


def _choose_encoding(path: Path, head: bytes, named: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    for signature, kind in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise TextError(f"{path} is {kind}; give its content as a plain text file")
    if named is not None:
        try:
            io.TextIOWrapper(io.BytesIO(), named)
        except LookupError as error:
            raise TextError(f"unknown text encoding {named!r}; try utf-8 or cp1252") from error
        return named
    # Spaces, line ends and Latin letters give unmarked UTF-16 its zeros, nearly all on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 50, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
