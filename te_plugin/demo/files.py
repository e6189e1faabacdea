"""Writes that a kill or a full disk cannot leave half done, and the JSON files made with them."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from te_plugin.errors import UsageError
from te_plugin.stored.files import sync


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error.strerror or str(error)) from None


def cannot_write(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"Cannot write {path}: {cause}. Nothing finished is lost: make room, or mend the "
        "folder, and run again with the same out_dir."
    )


def replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def write_record(path: Path, version: int, record: Mapping[str, object]) -> None:
    replace(path, (json.dumps({"format": version, **record}, allow_nan=False) + "\n").encode())


class DamagedError(UsageError):
    """A file is not as it was written."""


def read_record(path: Path, version: int, *keys: str) -> dict[str, Any]:
    """What `write_record` wrote, which has `keys`. A newer format than `version` is refused."""
    try:
        record = json.loads(path.read_bytes())
        newer = record["format"] > version
        whole = all(key in record for key in keys)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        newer = whole = False
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check out_dir.") from None
    if newer:
        raise UsageError(
            f"{path} has format {record['format']}, and this release reads up to {version}. "
            "Upgrade te_plugin, or name another out_dir."
        )
    if not whole:
        raise DamagedError(f"{path} is missing or damaged. Restore it, or name another out_dir.")
    return record


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock goes with the process, however that ends."""
    path = folder / ".lock"
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another run is using {folder}. Let it end, or name another out_dir."
        ) from None
    except OSError as error:
        notice = f"cannot lock {folder} ({error.strerror}), so keep other runs out of it"
        print(f"warning: {notice}", file=sys.stderr)
    try:
        yield
    finally:
        # A refused run leaves nothing. Removing the file before releasing it lets no two runs in.
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
