"""Corpora as they are published: JSON Lines, compressed, and behind links."""

import bz2
import gzip
import json
import lzma
import os
import random
import tarfile
import tracemalloc
import zipfile

import pytest

from te_plugin.demo import data

RECORDS = ["Zoë\u2019s kiln\nfires on Mondays.", "", 'One\u2028line, and a \\ or a ".']
DOCUMENTS = [text for text in RECORDS if text]


def zstd(content):
    return pytest.importorskip("backports.zstd").compress(content)


CODECS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd}


def json_lines(texts, field="text", **options):
    return "".join(json.dumps({"id": 1, field: text}, **options) + "\n" for text in texts)


def documents(path, **options):
    text = data.load(str(path), 0, **options)
    return [text.read(begin, end - begin).decode() for begin, end in text.spans()]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("name", ["a.jsonl", "A.NDJSON", "c4.00000-of-01024.json", "part-7"])
def test_each_record_is_a_document(tmp_path, name, codec):
    # In two streams, as parallel compressors write it.
    halves = (CODECS[codec](json_lines(half).encode()) for half in (RECORDS[:1], RECORDS[1:]))
    (tmp_path / f"[1]::{name}{codec}").write_bytes(b"".join(halves))
    assert documents(tmp_path) == DOCUMENTS


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_text_is_one_document(tmp_path, codec):
    (path := tmp_path / f"a.txt{codec}").write_bytes(CODECS[codec]("{é}\r\n[b]".encode("utf-16")))
    assert documents(path) == ["{é}\n[b]"]


@pytest.mark.parametrize("seed", range(30))
def test_records_read_the_same_however_they_were_saved(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(data, "_CHUNK", rng.choice([5, 50, 2**20]))
    texts = ["".join(rng.choices('ab é😀\n"{\\\x85\u2028', k=rng.randrange(9))) for _ in range(9)]
    lines = json_lines(texts, "body", ensure_ascii=rng.random() < 0.5)
    lines = rng.choice(["", "\n"]) + lines.replace("}\n", rng.choice(["}\n", "} \n\n"]))
    encoding, newline = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.choice(["\n", "\r\n"])
    path = tmp_path / rng.choice(["a.jsonl", "a.json"])
    path.write_text(lines.rstrip(rng.choice(["", "\n"])), encoding, newline=newline)
    assert documents(path, field="body") == [text for text in texts if text]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "a", "answer": "b"}', "no field 'text'.*'question', 'answer'.*text_field"),
        ('{"text": null}', "null for 'text'"),
        ('{"text": ["a"]}', "no string"),
        ('{"text": "cut sh', "no JSON object"),
        ('"words"', "no JSON object"),
    ],
)
def test_a_bad_record_is_named_and_never_skipped(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(ValueError, match=f"ine 3 of .*a.jsonl.*{message}"):
        documents(tmp_path)


@pytest.mark.parametrize("codec", list(CODECS)[1:])
@pytest.mark.parametrize("damage", [lambda whole: whole[:-9], lambda _: b"<html>404</html>"])
def test_a_damaged_download_is_refused(tmp_path, codec, damage):
    whole = CODECS[codec](json_lines(map(str, range(9000))).encode())
    (tmp_path / f"a.jsonl{codec}").write_bytes(damage(whole))
    with pytest.raises(ValueError, match="Cannot decompress .*a.jsonl"):
        documents(tmp_path)


def test_formats_that_are_not_read_are_named_and_not_trained_on(tmp_path, capsys):
    (tmp_path / "a.parquet").write_text("PAR1 words PAR1")
    (tmp_path / "array.json").write_text(json.dumps([{"text": "words"}]))
    (tmp_path / "info.json").write_text(json.dumps({"rows": 1}, indent=2))
    (tmp_path / "state.json").write_text(json.dumps({"rows": 1}))
    (tmp_path / "unnamed").write_bytes(gzip.compress(b"words"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "words")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "info.json")
    causes = {"a.parquet": "Parquet", "array.json": "JSON array", "info.json": "not JSON Lines"}
    causes |= {"state.json": "'rows'", "unnamed": "compressed", "a.zip": "archive"}
    for name, cause in {**causes, "a.tar.gz": "archive"}.items():
        with pytest.raises(ValueError, match=f"{name}' is .*{cause}"):
            documents(tmp_path / name)
    with pytest.raises(ValueError, match="0 bytes.*Parquet"):
        documents(tmp_path)
    (tmp_path / "words.txt").write_text("only these")
    assert documents(tmp_path) == ["only these"]
    notices = capsys.readouterr().err
    assert all(cause in notices for cause in causes.values())


@pytest.fixture
def linked(tmp_path):
    for name in ("corpus/b/one.txt", "corpus/d.txt", "disk/two.txt", "beside.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"corpus/a": "corpus/b", "corpus/a.txt": "corpus/d.txt", "corpus/c": "disk"}
    links |= {"corpus/e": "disk", "disk/back": "corpus", "corpus/up": ".", "corpus/gone": "nowhere"}
    for name, target in {**links, "corpus/self": "corpus/self"}.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    return tmp_path / "corpus"


def test_links_are_followed_and_each_file_is_read_once(linked, capsys):
    assert documents(linked) == ["corpus/b/one.txt", "disk/two.txt", "corpus/d.txt"]
    assert "gone, which is a link that leads nowhere" in capsys.readouterr().err


def test_raw_reading_takes_files_as_they_are_stored(linked):
    (linked / "f.jsonl").write_text(lines := json_lines(RECORDS))
    (linked / "g.gz").write_bytes(gzip.compress(b"words"))
    assert documents(linked, raw=True) == [
        "corpus/d.txt",
        "corpus/b/one.txt",
        "corpus/d.txt",
        lines,
    ]


def test_a_pipe_is_read_from_its_start():
    reader, writer = os.pipe()
    with open(writer, "w") as file:
        file.write(json_lines(RECORDS))
    with open(reader):
        assert documents(f"/dev/fd/{reader}") == DOCUMENTS


def test_a_compressed_corpus_is_never_held_in_memory(tmp_path):
    with gzip.open(tmp_path / "a.jsonl.gz", "wt", compresslevel=1) as file:
        file.writelines([json_lines(["word " * 2000])] * 5000)
    tracemalloc.start()
    try:
        text = data.load(str(tmp_path), 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(text.starts) == 5000 and len(text) > 50e6 and peak < 16e6
