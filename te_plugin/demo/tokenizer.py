"""Reads the tokenizer.json that data.tokenizer names, and encodes text with it."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from te_plugin.errors import UsageError

_REPAIR = "Name a tokenizer.json of the tokenizers library, or leave the key out to train on bytes."


class Piece(NamedTuple):
    """A part of a document, and whether it is the document's first and its last."""

    text: str
    first: bool
    last: bool


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Some broken files make the library panic, which prints Rust's backtrace before it raises."""
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


class Tokenizer:
    """`size` is one more than the highest id. `sha256` does not depend on how the file is saved."""

    def __init__(self, name: str) -> None:
        self._name = name
        content = self._read()
        try:
            import tokenizers
        except ImportError as error:
            raise UsageError(
                f"data.tokenizer needs the tokenizers library, which does not import: {error}. "
                "Run: pip install tokenizers"
            ) from None
        with self._refusing("is not valid JSON"):
            canonical = json.dumps(json.loads(content), sort_keys=True)
        cause = f"is JSON, but no tokenizer that tokenizers {tokenizers.__version__} reads"
        with self._refusing(cause), _without_stderr():
            self._tokenizer = tokenizers.Tokenizer.from_str(content)
        # A file may store these. They would cut documents, pad them, and encode them at random.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(self._tokenizer.model, tokenizers.models.BPE):
            self._tokenizer.model.dropout = None
        ids = list(self._tokenizer.get_vocab().values())
        if not ids:
            raise self._refusal("has an empty vocabulary")
        # The tokens that it puts around a document need not be in its vocabulary.
        around = self.encode([Piece("", first=True, last=True)])[0]
        self.size: int = max(ids + around.tolist()) + 1
        self.sha256 = hashlib.sha256(canonical.encode()).hexdigest()

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"data.tokenizer {self._name!r} {cause}. {_REPAIR}")

    @contextlib.contextmanager
    def _refusing(self, cause: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library raises bare Exceptions, and Rust's panics.
            raise self._refusal(f"{cause} ({' '.join(str(error).split())[:200]})") from None

    def _read(self) -> str:
        path = Path(self._name).expanduser()
        try:
            content = path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            raise self._refusal("does not exist") from None
        except IsADirectoryError:
            raise self._refusal("is a folder") from None
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise self._refusal("is not UTF-8 text, as a tokenizer.json must be") from None
        if not content.strip():
            raise self._refusal("is empty")
        return content

    def encode(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """Each piece's ids. Special tokens, such as a start mark, go only around a document."""
        with self._refusing("cannot encode the text"):
            encodings = self._tokenizer.encode_batch_fast([piece.text for piece in pieces])
        found = []
        for piece, encoding in zip(pieces, encodings, strict=True):
            of_text = np.array(encoding.special_tokens_mask) == 0
            text_began = np.logical_or.accumulate(of_text)
            kept = of_text | np.where(text_began, piece.last, piece.first)
            found.append(np.array(encoding.ids, np.uint32)[kept])
        return found
