"""Finds a data set in a cache folder. It downloads nothing, and writes only inside that folder."""

import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from te_plugin.demo import files
from te_plugin.errors import UsageError


def _stays_inside(name: str) -> bool:
    # Windows' rules know both kinds of slash, and drive letters.
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def _check(archive: zipfile.ZipFile, cache: Path) -> None:
    for member in archive.infolist():
        if not _stays_inside(member.filename) or stat.S_ISLNK(member.external_attr >> 16):
            raise UsageError(
                f"{archive.filename} holds {member.filename!r}, which is a link or leads out of "
                "the folder. Zip the data again, with plain files and relative paths."
            )
    if (size := sum(m.file_size for m in archive.infolist())) > shutil.disk_usage(cache).free:
        raise UsageError(
            f"{archive.filename} unpacks to {size / 1e6:,.0f} MB, more than {cache} has free. "
            "Make room, or name another data.cache."
        )


def _unpack(source: Path, folder: Path) -> None:
    """The folder appears whole or not at all, even if several processes unpack at once."""
    with (
        zipfile.ZipFile(source) as archive,
        tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch,
    ):
        _check(archive, folder.parent)
        (top := Path(scratch, "data")).mkdir()
        archive.extractall(top, [n for n in archive.namelist() if not n.startswith("__MACOSX/")])
        for path in top.rglob("*"):
            files.sync(path)
        # A zip of a folder holds that folder, and a zip of its contents does not.
        inside = list(top.iterdir())
        try:
            (inside[0] if len(inside) == 1 and inside[0].is_dir() else top).rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def find(cache: str, name: str) -> Path:
    """The folder `cache/name`, which is first unpacked from `cache/name.zip` if need be."""
    if not _stays_inside(name) or len(PureWindowsPath(name).parts) != 1:
        raise UsageError(f"data.name is {name!r}. Give the bare name of a folder in data.cache.")
    folder = Path(cache).expanduser() / name
    source = folder.with_name(f"{name}.zip")
    if folder.is_dir():
        return folder
    if not source.is_file():
        raise UsageError(
            f"There is neither {folder} nor {source}. Put the data there, or set data.cache and "
            "data.name: docs/training.md names the Debian packages that hold it."
        )
    try:
        _unpack(source, folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UsageError(f"Cannot unpack {source}: {error}. Copy or zip it again.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot unpack {source}: {error.strerror}. Make room, or name another data.cache."
        ) from None
    return folder
