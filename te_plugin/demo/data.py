"""Text as bytes, and batches of it."""

import codecs
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from te_plugin.errors import UsageError

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = [child for child in root.iterdir() if child.name not in _NOT_THE_LIBRARY]
    found = [*root.glob("*.py"), *(path for folder in folders for path in folder.glob("**/*.py"))]
    return sorted(p for p in found if _NOT_THE_LIBRARY.isdisjoint(p.relative_to(root).parts))


def _read(path: Path) -> bytes | None:
    """A file's text as UTF-8 with Unix line ends, or None if it is not text."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check data.path.") from None
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark))
    try:
        text = raw.decode(next(marked, "utf-8-sig"))
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n").encode()


def _texts(path: Path) -> list[bytes]:
    if not path.exists():
        raise UsageError(f"data.path {str(path)!r} does not exist. Name a text file or a folder.")
    if not path.is_dir():
        if (text := _read(path)) is None:
            raise UsageError(f"data.path {str(path)!r} is not UTF-8 text. Save it as UTF-8.")
        return [text]
    visible = (
        p for p in path.rglob("*") if not any(n[0] == "." for n in p.relative_to(path).parts)
    )
    texts = {file: _read(file) for file in sorted(visible) if file.is_file()}
    if skipped := [file for file, text in texts.items() if text is None]:
        print(
            f"Skipped {len(skipped)} files that are not UTF-8 text, such as {skipped[0]}.",
            file=sys.stderr,
        )
    return [text for text in texts.values() if text is not None]


def load(paths: str | Sequence[str] | None, at_least: int) -> np.ndarray:
    """The bytes of the files and folders named, or of Python's standard library."""
    if paths is None:
        texts = list(filter(None, map(_read, _standard_library())))
    else:
        names = (
            list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
        )
        if "" in names:
            raise UsageError("data.path is empty. Name a text file or a folder, or leave it out.")
        texts = [text for name in names for text in _texts(Path(str(name)).expanduser())]
    text = b"\n".join(filter(None, texts))
    if len(text) < at_least:
        raise UsageError(
            f"data.path {paths!r} holds {len(text)} bytes of text, and one sample takes "
            f"{at_least}. Give more text, or lower model.context."
        )
    return np.frombuffer(text, np.uint8)


def batch(text: np.ndarray, size: int, length: int, seed: int, step: int) -> np.ndarray:
    """Windows of the text. They depend on the seed and the step alone."""
    starts = np.random.default_rng([seed, step]).integers(0, len(text) - length + 1, size)
    return text[starts[:, None] + np.arange(length)].astype(np.int32)
