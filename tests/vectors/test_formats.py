"""Tests of reading and writing word vector files, including the format variants of other tools."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import draw_normal

from nnlib import vectors
from nnlib.vectors.question_files import read_pairs

TOKENS = ["new york", "windows 10", '"', ",", "春"]
VALUES = draw_normal(5, 4)


def load_bytes(directory, contents, name="vectors", **options):
    (directory / name).write_bytes(contents)
    return vectors.load(directory / name, **options)


def assert_vectors_equal(actual, tokens, values):
    assert actual.tokens == tokens
    np.testing.assert_array_equal(actual.vectors, np.float32(values))


@settings(max_examples=100)
@given(
    tokens=st.lists(st.text('a7.,;"#春\xa0\u2028\x85', min_size=1, max_size=3), min_size=1, max_size=4, unique=True),
    dim=st.integers(1, 5),
    format=st.sampled_from(["word2vec", "glove", "binary"]),
    suffix=st.sampled_from(["", ".gz", ".zip"]),
)
@example(tokens=["a", ",", ";"], dim=1, format="glove", suffix="")
def test_saved_vectors_round_trip(tmp_path_factory, tokens, dim, format, suffix):
    path = tmp_path_factory.getbasetemp() / f"vectors.{'bin' if format == 'binary' else 'txt'}{suffix}"
    tokens = [*tokens, "last"]
    values = draw_normal(len(tokens), dim)
    vectors.save(vectors.WordVectors(tokens, values), path, format)
    assert_vectors_equal(vectors.load(path), tokens, values)
    assert_vectors_equal(vectors.load(path, format), tokens, values)


@pytest.mark.parametrize("options", [{}, {"sep": "\t"}, {"sep": " "}, {"sep": ";", "decimal": ","}], ids=str)
@pytest.mark.parametrize("layout", ["unnamed index", "named index", "no index label", "token column", "named columns"])
def test_a_table_from_pandas_is_read(tmp_path, layout, options):
    frame = pd.DataFrame(VALUES, TOKENS)
    if layout == "named index":
        frame = frame.rename_axis("word")
    elif layout == "no index label":
        options = options | {"index_label": False}
    elif layout == "token column":
        frame = frame.reset_index(names="word")
    elif layout == "named columns":
        frame = frame.add_prefix("dim_")
    frame.to_csv(tmp_path / "table", **options)
    assert_vectors_equal(vectors.load(tmp_path / "table"), TOKENS, VALUES)


@pytest.mark.parametrize("header", ["", "3 2\n"])
@pytest.mark.parametrize("token", ["\ufeffthe", "\ufeff", "", " ", "\t", "\tthe", " the", "the end", "\u3000"])
def test_a_token_with_special_characters_preserves_its_vector(tmp_path, header, token):
    actual = load_bytes(tmp_path, f"{header}x 0.0 0.5\n{token} 1.0 0.5\nthe 2.0 0.5\n".encode())
    assert_vectors_equal(actual, ["x", token, "the"], [[0, 0.5], [1, 0.5], [2, 0.5]])


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("new york 1 2\nparis 3 4\n", ["new york", "paris"]),
        ("windows 10\t1\t2\nparis\t3\t4\n", ["windows 10", "paris"]),
        ("windows 10\t1 2\nparis\t3 4\n", ["windows 10", "paris"]),
        ("  a    1  2\n  bcd  3  4\n", ["a", "bcd"]),
        ('"a"\t"1"\t"2"\n"b"\t"3"\t"4"\n', ["a", "b"]),
        ("a\t1,0\t2,0\nb\t3,0\t4,0\n", ["a", "b"]),
        ("word,0.0,1.0\na,1,2\nb,3,4\n", ["a", "b"]),
        ("word,1,2\nb,3,4\n", ["word", "b"]),
        ("7 1.0 2.0\n3 3.0 4.0\n", ["7", "3"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tokens_are_delimited_without_a_header(tmp_path, text, tokens, encoding):
    assert_vectors_equal(load_bytes(tmp_path, text.encode(encoding)), tokens, [[1, 2], [3, 4]])


@pytest.mark.parametrize(("format", "name"), [("word2vec", "model.bin"), ("glove", "model.bin"), ("binary", "model")])
def test_the_contents_determine_the_format(tmp_path, format, name):
    vectors.save(vectors.WordVectors("abcde", VALUES), tmp_path / name, format)
    assert_vectors_equal(vectors.load(tmp_path / name, limit=2), ["a", "b"], VALUES[:2])


@pytest.mark.parametrize("values", [b"1 2\n", np.float32([1, 2]).tobytes()], ids=["text", "binary"])
def test_a_token_that_ends_in_a_partial_character_requires_errors_replace(tmp_path, values):
    contents = b"1 2\n" + "文文".encode()[:5] + b" " + values
    with pytest.raises(ValueError, match="errors='replace'"):
        load_bytes(tmp_path, contents)
    assert_vectors_equal(load_bytes(tmp_path, contents, errors="replace"), ["文\ufffd"], [[1, 2]])


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (b"0.5\t0.1\n0.1\t0.2\n", {}, "no token column"),
        (b"\t0.5\t0.1\n\t0.1\t0.2\n", {}, "no token column"),
        (b"a\tabout 1\t2\nb\t3\t4\nc\t5\t6\n", {}, "Line 1"),
        (b"1 0 0\n0 1 0\n", {}, "no token column"),
        (b"0,1,2\n0.5,0.1,0.2\n0.1,0.2,0.3\n", {}, "header or a vector"),
        (b"x\ty\n0.5\t0.1\n0.1\t0.2\n", {}, "no token column"),
        (b"mot\t0\t1\nroi\t0.5\t0.1\n", {}, "format='table'"),
        (b"a\t1\t2\nb\t3\t4\t5\n", {}, "Line 2"),
        (b"a 1 2\nwindows 10 3 4\n", {}, "needs a tab"),
        (b"a 0,5 1,5\nb 2,5 3,5\n", {}, "decimal point"),
        (b"2 2\na 0.5 1.5\nb 2.5 3.5\n", {"format": "binary", "limit": 1}, "values as text"),
        (b"3 2\nnew york \0\0\0\1\0\0\0\1\nb \0\0\0\1\0\0\0\1\n", {"limit": 2}, "misaligned"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", {}, "fastText model"),
        (b"a 1 2\n", {"errors": "skip"}, "errors='skip'"),
    ],
)
def test_an_ambiguous_or_malformed_file_raises(tmp_path, contents, options, message):
    with pytest.raises(ValueError, match=message):
        load_bytes(tmp_path, contents, **options)


@pytest.mark.parametrize(("format", "tokens"), [("table", ["0.5"]), ("glove", ["mot", "0.5"])])
def test_format_resolves_an_ambiguous_first_line(tmp_path, format, tokens):
    assert load_bytes(tmp_path, b"mot\t0\t1\n0.5\t0.5\t0.1\n", format=format).tokens == tokens


def test_a_token_followed_by_a_tab_and_comma_separated_values_raises(tmp_path):
    with pytest.raises(ValueError, match="one kind of delimiter"):
        load_bytes(tmp_path, b"king\t0.1,0.2,0.3\nqueen\t0.4,0.5,0.6\n")


def test_a_named_column_of_integer_tokens_after_a_row_index_is_the_token_column(tmp_path):
    frame = pd.DataFrame(VALUES, index=range(101, 106)).reset_index(names="token")

    actual = load_bytes(tmp_path, frame.to_csv().encode())

    assert list(actual.tokens) == ["101", "102", "103", "104", "105"]
    np.testing.assert_array_equal(actual.vectors, VALUES)


def test_a_space_separated_header_of_three_columns_raises(tmp_path):
    with pytest.raises(ValueError, match="header or a vector"):
        load_bytes(tmp_path, b"name 0 1 2\nking 0.1 0.2 0.3\nqueen 0.4 0.5 0.6\n")


def test_a_quote_token_that_pandas_escaped_in_a_headerless_tsv_is_unescaped(tmp_path):
    text = pd.DataFrame(VALUES, index=TOKENS).to_csv(sep="\t", header=False)

    assert list(load_bytes(tmp_path, text.encode()).tokens) == TOKENS


PAIRS = [("king", "queen", 9.0), ("king", "man", 5.0), ("queen", "woman", 2.0)]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("pos,word1,word2,score", "n,{},{},{}"),
        ("word1,pos1,word2,pos2,score", "{},n,{},n,{}"),
        ("0,1,2", "{},{},{}"),
        (",0,1,2", "7,{},{},{}"),
    ],
)
def test_the_header_of_a_similarity_file_selects_the_word_columns(tmp_path, header, row):
    (tmp_path / "pairs").write_text("\n".join([header, *(row.format(*pair) for pair in PAIRS)]))

    assert read_pairs(tmp_path / "pairs", None, "utf-8", "strict") == PAIRS


def test_a_leading_tag_column_without_a_header_raises(tmp_path):
    (tmp_path / "pairs").write_text("\n".join("n,{},{},{}".format(*pair) for pair in PAIRS))

    with pytest.raises(ValueError, match="word1 and word2"):
        read_pairs(tmp_path / "pairs", None, "utf-8", "strict")
