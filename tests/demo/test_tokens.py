"""Tokenizers: reading their files, encoding a text, and what a run remembers of them."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors, trainers

from te_plugin.demo import data, run_folder, settings, tokens, trainer
from te_plugin.demo.corpus import Corpus
from te_plugin.demo.job import Job
from te_plugin.demo.tokenizer import Tokenizer

import toy


def trained(size=300):
    made = tokenizers.Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"initial_alphabet": alphabet, "special_tokens": ["<s>", "</s>"]}
    made.train([str(toy.TEXT)], trainers.BpeTrainer(vocab_size=size, **options))
    made.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return made


def words(vocabulary):
    made = json.loads(tokenizers.Tokenizer(models.WordLevel({}, "?")).to_str())
    made["model"]["vocab"], made["pre_tokenizer"] = vocabulary, {"type": "WhitespaceSplit"}
    return json.dumps(made).encode()


def saved(made, path):
    made.save(str(path))
    return str(path)


def folder_of(path, *documents):
    path.mkdir()
    for number, document in enumerate(documents):
        (path / str(number)).write_text(document)
    return str(path)


def encoded(folder, tokenizer_path):
    ids = tokens.Tokens(data.load(folder, 0), Tokenizer(tokenizer_path))
    whole = ids.windows(np.array([0]), len(ids))[0]
    return [each.tolist() for each in np.split(whole, ids.starts[1:])]


def test_each_file_is_encoded_whole_whatever_the_tokenizer_stores(tmp_path):
    documents = toy.TEXT.read_text(), "naïve", "the Work\n"
    made = trained()
    expected = [made.encode(document).ids for document in documents]
    made.enable_truncation(8)
    made.enable_padding(length=16)
    made.model.dropout = 0.5
    folder = folder_of(tmp_path / "text", documents[0], "", *documents[1:])
    assert encoded(folder, saved(made, tmp_path / "t.json")) == expected


@pytest.mark.parametrize("document", ["the Work\nof the\n" * 9, "the Work " * 20 + "a", "é€" * 40])
def test_a_long_file_is_cut_unseen_and_marked_once(tmp_path, monkeypatch, document):
    monkeypatch.setattr(tokens, "_PIECE_BYTES", 23)
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 50)
    made, folder = trained(), folder_of(tmp_path / "text", document, document)
    assert encoded(folder, saved(made, tmp_path / "t.json")) == [made.encode(document).ids] * 2


def test_the_tokens_are_never_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE_BYTES", 2**12)
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 2**14)
    (tmp_path / "t.json").write_bytes(words({"a": 0}))
    text = data.load(folder_of(tmp_path / "text", "a " * 500_000), 0)
    tokenizer = Tokenizer(str(tmp_path / "t.json"))
    tracemalloc.start()
    try:
        ids = tokens.Tokens(text, tokenizer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(ids) == 500_000
    assert peak < len(ids)
    with toy.files_limited_to(1000), pytest.raises(ValueError, match="tokens.*TMPDIR"):
        tokens.Tokens(text, tokenizer)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_a_tokenizer_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    made, folder = trained(), folder_of(tmp_path / "text", "the Work")
    (tmp_path / "other.json").write_text(made.to_str(pretty=True), encoding, newline=newline)
    (tmp_path / "clean.json").write_text(made.to_str(), "utf-8")
    clean, other = (str(tmp_path / name) for name in ("clean.json", "other.json"))
    assert Tokenizer(other).sha256 == Tokenizer(clean).sha256
    assert encoded(folder, other) == [made.encode("the Work").ids]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("folder", "is a folder"),
        (b" \n", "is empty"),
        (b"\n\x0e\x80\xff", "is not UTF-8"),
        (words({"a": 0})[:-9], "is not valid JSON"),
        (b'{"model_type": "llama"}', "no tokenizer"),
        (b"[]", "no tokenizer"),
        (b'{"normalizer": {"type": "Precompiled", "precompiled_charsmap": null}}', "no tokenizer"),
        (words({}), "empty vocabulary"),
        (words({"a": 0}), "cannot encode the text"),
        (words({"?": 2**31}), "do not fit 32-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tokenizer_gets_one_line_and_writes_nothing(tmp_path, capfd, content, message):
    path = tmp_path / "t.json"
    if content == "folder":
        path.mkdir()
    elif content:
        path.write_bytes(content)
    with pytest.raises(
        ValueError, match=rf"^data.tokenizer '.*t.json' .*{message}.*\. Name a.*\.$"
    ):
        trainer.train(toy.config(f"data.tokenizer={path}"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert capfd.readouterr().err == ""


def test_only_a_tokenizer_needs_the_library(tmp_path, monkeypatch):
    path = saved(trained(), tmp_path / "t.json")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert len(Corpus(Job(toy.config("data.packed=true")))) == toy.TEXT.stat().st_size
    with pytest.raises(ValueError, match="pip install tokenizers"):
        Job(toy.config(f"data.tokenizer={path}"))


@pytest.mark.parametrize(
    ("given", "highest_id", "rows"),
    [(256, 9, 256), (256, 256, 384), (1000, 999, 1000), (1, 9, 128), (1, None, 256)],
)
def test_the_vocabulary_grows_to_hold_every_id(tmp_path, given, highest_id, rows):
    (tmp_path / "t.json").write_bytes(words({"?": 0, "a": highest_id}))
    tokenizer = tmp_path / "t.json" if highest_id else "null"
    cfg = toy.config(f"model.vocabulary={given}", f"data.tokenizer={tokenizer}")
    assert Job(cfg).stock_model.vocabulary == rows


def test_too_little_text_is_counted_in_tokens(tmp_path):
    (tmp_path / "t.json").write_bytes(words({"?": 0}))
    folder = folder_of(tmp_path / "text", "three lengthy wordings")
    with pytest.raises(ValueError, match="holds 3 tokens of text, and one sample takes 17"):
        Corpus(Job(toy.config(f"data.tokenizer={tmp_path / 't.json'}", f"data.path={folder}")))


def settings_of(*overrides):
    cfg = toy.config(*overrides)
    return Corpus(Job(cfg)).settings(cfg)


def test_a_run_notices_a_tokenizer_that_comes_goes_or_changes(tmp_path):
    plain = settings_of("model.vocabulary=384")
    first, moved, other = (
        settings_of(f"data.tokenizer={saved(trained(size), tmp_path / name)}")
        for name, size in (("a.json", 300), ("b.json", 300), ("a.json", 301))
    )
    assert settings.changes(first, moved) == {}
    for old, new, phrase in [
        (first, other, "is another tokenizer"),
        (plain, first, "was unset and is now set"),
        (first, plain, "was set and is now unset"),
    ]:
        assert settings.changes(old, new) == {"data.tokenizer": f"data.tokenizer {phrase}"}


def test_a_run_notices_other_documents_only_if_it_keeps_them_apart(tmp_path):
    line = "a line that is longer than a row"
    one = f"data.path={folder_of(tmp_path / 'one', line + chr(10) + line)}"
    two = f"data.path={folder_of(tmp_path / 'two', line, line)}"
    packed = settings_of(two, "data.packed=true")
    assert settings_of(one) == settings_of(two)
    assert list(settings.changes(settings_of(two), packed)) == ["data.packed"]
    assert list(settings.changes(settings_of(one, "data.packed=true"), packed)) == [
        "data.documents"
    ]


def test_a_run_of_the_first_format_has_the_sizes_that_it_does_not_store():
    folder = toy.TEXT.parent / "integration" / "fixtures" / "run_format_1"
    stored = json.loads((folder / "run.json").read_text())["settings"]
    same = settings_of("te.recipe=DelayedScaling", "model.kv_heads=2")
    assert {key for key in same if not key.startswith("te.")} <= set(stored)
    assert run_folder.inspect(folder, same, insist=False).checkpoint.step == 30
    for override, message in ("kv_heads=1", "kv_heads was 2"), ("vocabulary=512", "was 256"):
        with pytest.raises(ValueError, match=f"another model.*{message}"):
            run_folder.inspect(folder, settings_of(f"model.{override}"), insist=True)
