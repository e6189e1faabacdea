"""Reads text however an editor saved it."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

from te_plugin.errors import UsageError

_CHUNK = 2**20
# UTF-32's little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def marked_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


class NotTextError(Exception):
    """A file holds something other than Unicode text."""


def as_utf8(path: Path) -> Iterator[bytes]:
    """A file's text in pieces, as UTF-8 with Unix line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            chunks = iter(functools.partial(file.read, _CHUNK), b"")
            first = next(chunks, b"")
            characters = codecs.getincrementaldecoder(marked_encoding(first) or "utf-8")()
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            for chunk in itertools.chain([first], chunks, [b""]):
                piece = decoder.decode(chunk, final=not chunk)
                if "\0" in piece:
                    raise NotTextError
                yield piece.encode()
    except UnicodeError:
        raise NotTextError from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
