import bz2
import glob
import gzip
import lzma
import re
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_data_directory, run_code

from nnlib.text import Corpus, Vocabulary, token_counts, word_hash_table
from nnlib.text import corpus as corpus_module

TEXT = "浣溪沙\n一曲 新词𠀀酒\ue000\n\n如梦令\n昨夜 雨疏 风骤\n"
VARIANTS = {
    "bom.txt": TEXT.encode("utf-8-sig"),
    "utf-16-le.txt": ("\ufeff" + TEXT.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be.gz": gzip.compress(("\ufeff" + TEXT).encode("utf-16-be")),
    "decompressed by a browser.gz": TEXT.encode(),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "no final newline.txt": TEXT.rstrip().encode(),
    "blank.txt": ("\n \n" + TEXT.replace("\n\n", "\n\n\t\n\n") + "\n\n").encode(),
    "spaces.txt": TEXT.replace("\n", " \u3000\n").encode(),
    "text.gz": gzip.compress(TEXT.encode()),
    "text.bz2": bz2.compress(TEXT.encode()),
    "TEXT.XZ": lzma.compress(TEXT.encode()),
}
DOCUMENTS = {"lines": re.findall(".+", TEXT), "blocks": TEXT.strip().split("\n\n"), "stream": [TEXT.strip()]}


def write_file(directory, name, contents):
    (directory / name).write_bytes(contents)
    return directory / name


@pytest.mark.parametrize("name", VARIANTS)
def test_encoding_compression_and_whitespace_do_not_change_the_tokens(tmp_path, name):
    path = write_file(tmp_path, name, VARIANTS[name])
    for document_mode, documents in DOCUMENTS.items():
        assert list(Corpus(path, "char", document_mode)) == [list(document) for document in documents]
        assert list(Corpus(str(path), "word", document_mode)) == [document.split() for document in documents]
    vocabulary = Vocabulary.from_corpus(corpus := Corpus(path, documents="stream"))
    assert vocabulary.decode(vocabulary.encode(corpus)) == TEXT


@given(st.text("ab \t\n\ufeff", max_size=60), st.text(" \n", max_size=4), st.integers(1, 12))
def test_read_size_does_not_change_the_tokens(tmp_path_factory, text, prefix, read_size):
    text = f"{prefix}x{text}"
    path = write_file(tmp_path_factory.mktemp("chunks"), "text", text.encode())
    normalized = re.sub(r"[ \t]+$", "", text.replace("\ufeff", ""), flags=re.M).strip("\n")
    blocks = re.split("\n{2,}", normalized)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus_module, "_READ_SIZE", read_size)
        for document_mode, texts in {
            "lines": re.findall(".+", normalized),
            "blocks": blocks,
            "stream": ["\n\n".join(blocks)],
        }.items():
            for unit, split in {"char": list, "word": str.split}.items():
                corpus = Corpus(path, unit, document_mode)
                documents = [split(text) for text in texts]
                assert list(corpus) == documents
                stream = [token for document in documents for token in [*document, *corpus.end]]
                vocabulary = Vocabulary(set(stream), unit)
                assert [vocabulary.tokens[token_id] for token_id in vocabulary.encode(corpus, strict=True)] == stream


@given(st.lists(st.text("aé词𠀀\ud800", min_size=1, max_size=12) | st.just(["ab", "a"] * 3), min_size=1, max_size=5))
def test_vectorized_character_counts_and_ids_match_python(documents):
    tokens = [token for document in documents for token in [*document, "\n"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_counts, "_MIN_VECTORIZED_LENGTH", 5)
        vocabulary = Vocabulary.from_corpus(Corpus(documents))
        assert dict(zip(vocabulary, vocabulary.counts, strict=True)) == {"UNK": 0, **Counter(tokens)}
        small_vocabulary = Vocabulary(["é", "ab", "\n"])
        assert small_vocabulary.encode(Corpus(documents)).tolist() == [
            small_vocabulary.ids.get(token, 0) for token in tokens
        ]


@given(
    st.lists(st.text("ab词𠀀\ud800 \t\n\x1f\xa0\u3000\u200b") | st.just(["a b", "a"]), max_size=6), st.integers(0, 30)
)
def test_hash_table_tokenization_matches_str_split(documents, min_hash_table_length):
    documents = [*documents, "a b"]
    split = [document.split() if isinstance(document, str) else document for document in documents]
    tokens = [token for words in split if words for token in [*words, "\n"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_counts, "_MIN_VECTORIZED_LENGTH", 3)
        patch.setattr(token_counts, "_MIN_HASH_TABLE_LENGTH", min_hash_table_length)
        vocabulary = Vocabulary.from_corpus(corpus := Corpus(documents, "word"))
        assert dict(zip(vocabulary, vocabulary.counts, strict=True)) == {"UNK": 0, **Counter(tokens)}
        small_vocabulary = Vocabulary(["a", "a b", "\n"], "word")
        assert small_vocabulary.encode(corpus).tolist() == [small_vocabulary.ids.get(token, 0) for token in tokens]


def test_counts_and_ids_are_preserved_when_a_full_hash_table_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(token_counts, "_MIN_HASH_TABLE_LENGTH", 0)
    monkeypatch.setattr(word_hash_table, "_CHARACTER_CAPACITY", 2**18)
    lines = np.random.default_rng(0).integers(0, 100_000, (20_000, 10)).astype(str).tolist()
    text = "".join(" ".join(line) + "\n" for line in lines)
    vocabulary = Vocabulary.from_corpus(corpus := Corpus(write_file(tmp_path, "numbers", text.encode()), "word"))
    assert vocabulary.decode(vocabulary.encode(corpus)) == vocabulary.decode(vocabulary.encode(text)) == text
    assert dict(zip(vocabulary, vocabulary.counts, strict=True)) == {"UNK": 0, "\n": 20_000, **Counter(text.split())}


def test_large_corpus_is_read_without_a_numba_cache_directory():
    code = """
import nnlib.text as text, numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []
print(*text.Vocabulary.from_corpus(text.Corpus(["to be " * 1_500_000], "word")).counts)
"""
    assert run_code(code) == "0 1500000 1500000 1"


@pytest.mark.parametrize("length", [1, 10_000])
def test_strict_encoding_reports_the_first_unknown_character(length):
    with pytest.raises(ValueError, match="'词' is not in"):
        Vocabulary("ab").encode("ab" * length + "词c", strict=True)


@pytest.mark.parametrize(("text", "encoding"), [(TEXT, "gb18030"), (TEXT, "utf-32"), ("plain text", "utf-16-le")])
def test_non_utf8_file_requires_the_encoding_argument(tmp_path, text, encoding):
    path = write_file(tmp_path, "poems.txt", text.encode(encoding))
    with pytest.raises(ValueError, match=r"poems\.txt.*encoding option"):
        list(Corpus(path))
    assert list(Corpus(path, encoding=encoding)) == list(Corpus(text.splitlines()))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("empty", b"", "no text in"),
        ("blank", b" \n\n", "no text in"),
        ("truncated.gz", VARIANTS["text.gz"][:-9], "truncated"),
    ],
    ids=["empty", "blank", "truncated"],
)
def test_empty_or_truncated_file_raises_with_its_path(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=message) as exception_info:
        list(Corpus(write_file(tmp_path, name, contents)))
    assert name in str(exception_info.value)


def test_long_line_is_read_in_bounded_memory(tmp_path):
    path = write_file(tmp_path, "line", b"antidisestablishmentarianism " * 3_000_000)
    Vocabulary(["a"], "word").encode("a " * 2**23)  # compile first, so that tracemalloc does not measure Numba
    tracemalloc.start()
    try:
        assert Vocabulary.from_corpus(Corpus(path, "word")).counts.tolist() == [0, 3_000_000, 1]
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_word_over_the_length_limit_raises(tmp_path):
    with pytest.raises(ValueError, match="word or a whitespace run of over"):
        list(Corpus(write_file(tmp_path, "word", b"a" * 3_000_000), "word"))


def test_source_may_mix_paths_strings_and_token_lists(tmp_path):
    items = [write_file(tmp_path, "file", b"a b"), "c d\n", "", ["e f"]]
    assert list(Corpus(items, "word")) == [["a", "b"], ["c", "d"], ["e f"]]


def test_source_may_be_an_open_file(tmp_path):
    with write_file(tmp_path, "poems", VARIANTS["bom.txt"]).open(encoding="utf-8") as file:
        assert list(Corpus(file, documents="blocks")) == list(Corpus(DOCUMENTS["blocks"]))


def test_in_memory_documents_are_normalized():
    assert list(Corpus(["\ufeffa \r\nb", list("\ufeffa\0")])) == [["a", "\n", "b"], ["a", "\0"]]


def test_exhausted_iterator_raises():
    list(corpus := Corpus(iter(["a b"])))
    with pytest.raises(ValueError, match="exhausted iterator"):
        list(corpus)


@pytest.mark.parametrize(
    "get_names",
    [lambda: glob.glob("*"), lambda: glob.iglob("*"), lambda: ["missing.txt"], lambda: [Path("notes"), "notes"]],
    ids=["list", "iterator", "from another directory", "after a Path"],
)
def test_file_names_as_strings_raise(tmp_path, monkeypatch, get_names):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, "notes", b"a b")
    with pytest.raises(ValueError, match=r"file names.*Path\(name\)"):
        list(Corpus(get_names(), "word"))


def test_a_document_may_equal_a_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, "notes", b"a b")
    assert list(Corpus(["notes", "more text"], "word")) == [["notes"], ["more", "text"]]


def test_dataframe_source_raises():
    with pytest.raises(TypeError, match="one column"):
        Corpus(pd.DataFrame({"text": ["a b"]}))


def test_decoding_error_reports_the_byte_offset_and_errors_replace_avoids_it(tmp_path):
    path = write_file(tmp_path, "text", "词 ".encode() * 20_000 + b"\xff")
    with pytest.raises(ValueError, match=r"at byte 80000.*errors='replace'"):
        list(Corpus(path))
    assert list(Corpus(path, "word", errors="replace")) == [["词"] * 20_000 + ["\ufffd"]]


def test_id_order_is_independent_of_the_hash_seed():
    code = "from nnlib.text import *; print(*Vocabulary.from_corpus(Corpus([list({'d', 'b', 'c'}) + ['z'] * 2])))"
    assert {run_code(code, PYTHONHASHSEED=seed) for seed in "12"} == {"UNK z \n b c d"}


def test_min_count_maps_rare_tokens_to_unk():
    corpus = Corpus(["a a a b b c UNK"], "word")
    vocabulary = Vocabulary.from_corpus(corpus, min_count=2)
    assert (vocabulary.tokens, vocabulary.counts.tolist()) == (["UNK", "a", "b"], [3, 3, 2])


def test_max_size_maps_rare_tokens_to_unk():
    corpus = Corpus(["a a a b b c UNK"], "word")
    assert Vocabulary.from_corpus(corpus, max_size=2).encode("b a UNK").tolist() == [0, 1, 0]


def test_min_count_that_excludes_every_token_raises():
    with pytest.raises(ValueError, match="min_count=5"):
        Vocabulary.from_corpus(Corpus(["three short words"], "word"), min_count=5)


def test_decoding_an_out_of_range_id_raises():
    with pytest.raises(ValueError, match="0 to 2"):
        Vocabulary("ab").decode([-1])


def test_song_ci_corpus_matches_the_published_counts():
    corpus = Corpus(get_data_directory("songci") / "songci.txt", documents="blocks")
    vocabulary = Vocabulary.from_corpus(corpus)
    assert (sum(1 for _ in corpus), len(vocabulary) - 1, vocabulary.counts.sum()) == (21_050, 6045, 1_983_735)
