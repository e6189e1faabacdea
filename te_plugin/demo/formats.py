"""The documents in one file of a corpus: plain text or JSON Lines, compressed or not."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec.compression

from te_plugin.errors import UsageError

# Each ending, with fsspec's name for its codec and the module that it needs.
_CODECS = {
    ".gz": ("gzip", "zlib"),
    ".gzip": ("gzip", "zlib"),
    ".bz2": ("bz2", "bz2"),
    ".xz": ("xz", "lzma"),
    ".lzma": ("lzma", "lzma"),
    ".zst": ("zstd", "backports.zstd"),
    ".zstd": ("zstd", "backports.zstd"),
    ".lz4": ("lz4", "lz4"),
}
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
_EXPORT = "Export its text as JSON Lines."
_AS_UTF8 = "Save it as UTF-8. If it is compressed, end its name in .gz, .bz2, .xz or .zst."
_UNREAD = {
    ".parquet": ("a Parquet table", _EXPORT),
    **dict.fromkeys((".arrow", ".feather"), ("an Arrow table", _EXPORT)),
    **dict.fromkeys((".tfrecord", ".tfrecords"), ("a TFRecord file", _EXPORT)),
    **dict.fromkeys(
        (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".7z", ".rar"),
        ("an archive", "Unpack it, and name its folder."),
    ),
}


class Piece(NamedTuple):
    """A part of a document that is not empty, and whether it is the document's first."""

    utf8: bytes
    first: bool


class NotTextError(Exception):
    """A file is of a kind that is not read. The message goes on from "The file is"."""

    def __init__(
        self,
        kind: str = "not UTF-8 text",
        repair: str = _AS_UTF8,
    ) -> None:
        super().__init__(f"{kind}. {repair}")
        self.kind = kind


def _ending(path: Path) -> str:
    """That of the name, without the compression's."""
    inner = Path(path.stem) if path.suffix.lower() in _CODECS else path
    return inner.suffix.lower()


def is_plain(path: Path) -> bool:
    """Whether its name promises a text of at least the file's size."""
    return _ending(path) not in (".json", *_JSON_LINES, *_UNREAD)


@contextlib.contextmanager
def _opened(path: Path, decompress: bool) -> Iterator[IO[str]]:
    """The file's text, with Unix line ends and no byte-order mark."""
    codec, module = _CODECS.get(path.suffix.lower() * decompress, (None, None))
    if codec not in fsspec.compression.compr:
        raise UsageError(
            f"{path} is compressed with {codec}, and Python has no {module} here. Install that, "
            "or decompress the file."
        )
    try:
        with path.open("rb") as stored, fsspec.compression.compr[codec](stored, mode="rb") as file:
            buffered = io.BufferedReader(file)
            yield io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)))
    except UnicodeError:
        raise NotTextError from None
    except (UsageError, NotTextError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if codec is None:
            raise
        raise UsageError(
            f"Cannot decompress {path} as {codec}: {str(error).rstrip('.')}. The file is damaged, "
            "cut short or misnamed. Fetch it again, or rename it."
        ) from None


def _utf8(text: IO[str], size: int, head: str = "") -> Iterator[bytes]:
    while part := head or text.read(size):
        if "\0" in part:
            raise NotTextError
        yield part.encode()
        head = ""


def one_document(parts: Iterable[bytes]) -> Iterator[Piece]:
    return (Piece(part, first=not number) for number, part in enumerate(parts))


def _record(line: str) -> dict[str, Any]:
    # Files that were joined by `cat` keep each one's byte-order mark.
    record = json.loads(line.lstrip("\ufeff"), strict=False)
    if not isinstance(record, dict):
        raise ValueError(f"it holds a {type(record).__name__}")
    return record


def _lacks(record: dict[str, Any], field: str) -> str:
    fields = ", ".join(map(repr, itertools.islice(record, 20))) or "none"
    return f"has no field {field!r}. Its fields are: {fields}. Name one in data.text_field."


def _records(lines: Iterable[str], path: Path, field: str) -> Iterator[Piece]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = _record(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"Line {number} of {path} is no JSON object ({getattr(error, 'msg', error)}). "
                "JSON Lines has a whole one on each line. Mend the line, or remove it."
            ) from None
        if field not in record:
            raise UsageError(f"The JSON on line {number} of {path} {_lacks(record, field)}")
        if not isinstance(text := record[field], str):
            raise UsageError(
                f"The JSON on line {number} of {path} has {json.dumps(text)[:40]} for {field!r}, "
                "which is no string. Mend the line, or name another field in data.text_field."
            )
        if text:
            # JSON can hold half of a surrogate pair, and crawled text does.
            yield Piece(text.encode(errors="replace"), first=True)


def raw_text(path: Path, size: int) -> Iterator[bytes]:
    """The text that is stored in the file, whatever it stands for, in pieces of `size`."""
    with _opened(path, decompress=False) as text:
        yield from _utf8(text, size)


def _are_records(line: str, rest: Iterable[str], ending: str, field: str) -> bool:
    """Judges a file by its first line that is not blank. It reads `rest` only to refuse one."""
    is_json = ending in (".json", *_JSON_LINES)
    if is_json and line.startswith("["):
        raise NotTextError("a JSON array", "Write a record on each line, as `jq -c '.[]'` does.")
    if ending in _JSON_LINES or not line:
        return is_json
    try:
        first = _record(line)
    except (ValueError, RecursionError):
        if is_json:
            raise NotTextError("JSON, but not JSON Lines", "Write a record on each line.") from None
        return False
    # Shards are often named .json, or by their number alone. So is a data set's metadata.
    if is_json and field not in first and not any(map(str.strip, rest)):
        raise NotTextError("JSON with no text", f"Its one line {_lacks(first, field)}")
    return is_json or field in first


def pieces(path: Path, field: str, size: int) -> Iterator[Piece]:
    """Each record's `field` if the file is JSON Lines, else its whole text in pieces of `size`.

    The file is read once, so it may be a pipe.
    """
    if (ending := _ending(path)) in _UNREAD:
        raise NotTextError(*_UNREAD[ending])
    with _opened(path, decompress=True) as text:
        head = text.read(size)
        if head.lstrip().startswith("{") or not head.strip():
            head += text.readline()
        line, _, after = head.lstrip().partition("\n")
        if _are_records(line, itertools.chain([after], text), ending, field):
            yield from _records(itertools.chain(io.StringIO(head), text), path, field)
        else:
            yield from one_document(_utf8(text, size, head))
