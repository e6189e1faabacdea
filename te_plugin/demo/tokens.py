"""A text's token ids. Like the text they stay on disk, and are made a little at a time."""

import array
import codecs
import itertools
from collections.abc import Iterator

import numpy as np

from te_plugin.demo import data
from te_plugin.demo.tokenizer import Piece, Tokenizer
from te_plugin.errors import UsageError

# The library takes about a hundred bytes for each that it encodes, and a thread for each piece.
_PIECE_BYTES = 2**17
_BATCH_CHARACTERS = 2**21
# What an encoding costs however short its text, as the records of JSON Lines may be.
_CHARACTERS_PER_PIECE = 32
_ID = np.dtype(np.int32)


def _pieces(text: data.Text) -> Iterator[Piece]:
    """Each document, with a long one cut at line ends, or failing those before a space."""
    for begin, end in text.spans():
        decoder, at = codecs.getincrementaldecoder("utf-8")(), begin
        while at < end:
            raw = text.read(at, min(_PIECE_BYTES, end - at))
            if at + len(raw) < end:
                raw = raw[: raw.rfind(b"\n") + 1 or max(raw.rfind(b" "), 0) or len(raw)]
            yield Piece(decoder.decode(raw), first=at == begin, last=at + len(raw) == end)
            at += len(raw)


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + _CHARACTERS_PER_PIECE
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


class Tokens:
    """Every document's ids, one after another. `starts` says where each document begins."""

    unit = "tokens"

    def __init__(self, text: data.Text, tokenizer: Tokenizer) -> None:
        self.starts, self._size = array.array("q"), 0
        encoded = (zip(b, tokenizer.encode(b), strict=True) for b in _batches(_pieces(text)))
        try:
            self._file = data.working_file(self)
            for piece, ids in itertools.chain.from_iterable(encoded):
                if piece.first:
                    self.starts.append(self._size)
                self._file.write(ids.astype(_ID).tobytes())
                self._size += len(ids)
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"Cannot store the text's tokens: {error.strerror}. {data.MORE_ROOM}"
            ) from None

    def __len__(self) -> int:
        return self._size

    def _read(self, start: int, length: int) -> bytes:
        self._file.seek(start * _ID.itemsize)
        return self._file.read(length * _ID.itemsize)

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        joined = b"".join(self._read(start, length) for start in starts)
        return np.frombuffer(joined, _ID).reshape(-1, length)
