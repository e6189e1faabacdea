"""Text as bytes, and batches of it. The text stays on disk, so it may be larger than memory."""

import array
import collections
import contextlib
import hashlib
import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from te_plugin.demo import formats, listing
from te_plugin.demo.formats import NotTextError
from te_plugin.errors import UsageError

_CHUNK = 2**20
MORE_ROOM = "Set TMPDIR to a folder with more room, or name less text in data.path."


class Ids(Protocol):
    """What rows are cut from: a text's bytes, or its tokens."""

    unit: str

    def __len__(self) -> int: ...


def as_utf8(path: Path) -> Iterator[bytes]:
    """A file's text in pieces, as UTF-8 with Unix line ends and no byte-order mark."""
    return formats.raw_text(path, _CHUNK)


def working_file(owner: object) -> IO[bytes]:
    """A temporary file that goes when its owner or the process does."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, _discard, file)
    return file


class Text:
    """Documents joined by newlines. `starts` says where each one that is not empty begins."""

    unit = "bytes"

    def __init__(self) -> None:
        self._file, self.starts = working_file(self), array.array("q")
        self._size, self._hash = 0, hashlib.sha256()

    def __len__(self) -> int:
        return self._size

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def append(self, pieces: Iterable[formats.Piece]) -> None:
        """Adds all of one file's documents, or raises and adds none of them."""
        self._file.seek(size := self._size)
        running, starts = self._hash.copy(), array.array("q")
        for utf8, first in pieces:
            separator = b"\n" if size and first else b""
            if first:
                starts.append(size + len(separator))
            size += self._file.write(separator + utf8)
            running.update(separator + utf8)
        self._file.flush()
        self.starts += starts
        self._size, self._hash = size, running

    def spans(self) -> Iterator[tuple[int, int]]:
        """Where each document begins and ends, without the newline that joins it to the next."""
        for start, following in itertools.pairwise(itertools.chain(self.starts, [self._size + 1])):
            yield start, following - 1

    def read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(length)

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        joined = b"".join(self.read(start, length) for start in starts)
        return np.frombuffer(joined, np.uint8).reshape(-1, length).astype(np.int32)


def _discard(file: IO[bytes]) -> None:
    # Closing flushes, which fails again on a full disk.
    with contextlib.suppress(OSError):
        file.close()


def _check_room(files: Sequence[Path]) -> None:
    """Refuses at once what is sure not to fit. Other files' texts have no known size."""
    size = sum(
        file.stat().st_size for file in files if formats.is_plain(file) and os.path.isfile(file)
    )
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"data.path holds {size / 1e6:,.0f} MB, and {folder} has {free / 1e6:,.0f} MB free "
            f"for its working copy. {MORE_ROOM}"
        )


def _pieces(file: Path, field: str, raw: bool) -> Iterable[formats.Piece]:
    if os.path.isdir(file):
        raise NotTextError("a folder that may not be read", "Check its permissions.")
    if not os.path.exists(file):
        raise NotTextError("a link that leads nowhere", "Mend it, or remove it.")
    return formats.one_document(as_utf8(file)) if raw else formats.pieces(file, field, _CHUNK)


def load(
    paths: str | Sequence[str] | None, at_least: int, field: str = "text", raw: bool = False
) -> Text:
    """The text of the files and folders named, or of Python's standard library.

    `field` holds the text of a JSON record. `raw` takes each file's text as it is stored.
    """
    named = [] if paths is None else listing.named(paths)
    skipped: dict[str, list[tuple[Path, str]]] = collections.defaultdict(list)
    files = [file for path in named for file in listing.files(path, raw)]
    files = listing.standard_library() if paths is None else files
    try:
        _check_room(files)
        text = Text()
        for file in files:
            try:
                text.append(_pieces(file, field, raw))
            except NotTextError as error:
                if file in named:
                    raise UsageError(f"data.path {str(file)!r} is {error}") from None
                skipped[error.kind].append((file, str(error)))
    except OSError as error:
        raise UsageError(
            f"Cannot make a working copy of the text: {error.strerror}. {MORE_ROOM}"
        ) from None
    notices = [
        f"Skipped {len(alike)} file(s) such as {alike[0][0]}, which is {alike[0][1]}"
        for alike in skipped.values()
    ]
    if notices and not len(text):
        raise UsageError(f"data.path {paths!r} holds 0 bytes of text. {' '.join(notices)}")
    if notices and named:
        print(*notices, sep="\n", file=sys.stderr)
    require_sample(text, paths, at_least)
    return text


def require_sample(text: Ids, paths: str | Sequence[str] | None, length: int) -> None:
    if len(text) < length:
        raise UsageError(
            f"data.path {paths!r} holds {len(text)} {text.unit} of text, and one sample takes "
            f"{length}. Give more text, or lower model.context."
        )


def training_size(text: Ids, held_out: float, length: int) -> int:
    """How many ids at the start of the text are trained on. The rest is held out."""
    rest = int(held_out * len(text))
    if held_out and min(rest, len(text) - rest) < length:
        raise UsageError(
            f"data.held_out splits the text into {len(text) - rest} and {rest} {text.unit}, and "
            f"one sample takes {length}. Give more text, or change data.held_out."
        )
    return len(text) - rest


def random_starts(end: int, size: int, length: int, seed: int, step: int) -> np.ndarray:
    """Where a step's windows begin. That depends on the seed and the step alone."""
    return np.random.default_rng([seed, step]).integers(0, end - length + 1, size)


def disjoint_starts(end: int, length: int, seed: int) -> np.ndarray:
    """Shuffled windows that tile the text. One's last target is the next one's first input."""
    return np.random.default_rng(seed).permutation(np.arange(0, end - length + 1, length - 1))


def even_starts(begin: int, end: int, size: int, length: int, most: int) -> np.ndarray:
    """Up to `most` batches of windows, spread evenly from `begin` to `end`."""
    batches = min(most, -(-(end - begin) // (size * length)))
    return np.linspace(begin, end - length, batches * size).astype(np.int64).reshape(batches, size)


def batch(text: Text, size: int, length: int, seed: int, step: int) -> np.ndarray:
    return text.windows(random_starts(len(text), size, length, seed, step), length)
