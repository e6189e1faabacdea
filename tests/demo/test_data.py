import numpy as np
import pytest

from te_plugin.demo import data

TEXT = "naïve text\nin two lines\n"


def test_the_default_text_is_the_standard_library():
    text = data.load(None, at_least=1).tobytes()
    assert 8e6 < len(text) < 2e7
    assert b"class JSONDecoder" in text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    assert data.load(str(tmp_path / "a.txt"), at_least=1).tobytes() == TEXT.encode()


def test_folders_and_lists(tmp_path, capsys):
    (tmp_path / "inner").mkdir()
    for name, content in {
        "b.txt": b"b",
        "inner/c.md": b"c",
        ".hidden": b"x",
        "d.png": b"\x89\0",
    }.items():
        (tmp_path / name).write_bytes(content)
    assert data.load([str(tmp_path), str(tmp_path / "b.txt")], at_least=1).tobytes() == b"b\nc\nb"
    assert "d.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "holds 0 bytes"),
        (b"ab", "one sample takes 5"),
        (b"caf\xe9 au lait", "UTF-8"),
    ],
)
def test_bad_paths(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.load(str(tmp_path / "a.txt"), at_least=5)


def test_an_empty_folder_or_name(tmp_path):
    for path, message in [(str(tmp_path), "holds 0 bytes"), ("", "is empty")]:
        with pytest.raises(ValueError, match=message):
            data.load(path, at_least=1)


def test_batches_are_windows_that_depend_on_seed_and_step():
    text = np.arange(200, dtype=np.uint8)
    first, again, later = (data.batch(text, 8, 5, 0, step) for step in (0, 0, 1))
    assert (np.diff(first) == 1).all()
    assert (first == again).all()
    assert (first != later).any()
    assert (data.batch(text, 1, 200, 0, 0) == text).all()
