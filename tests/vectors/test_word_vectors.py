import json
import os
import subprocess
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, draw_normal

from nnlib.text import Vocabulary
from nnlib.vectors import WordVectors, evaluate_analogies, evaluate_pairs, load, save

TOKENS = ["the", "春", "𠀀", "\u3000", "no\xa0break", "#", "12", *(f"w{index}" for index in range(93))]
VECTORS = WordVectors(TOKENS, draw_normal(100, 6))
WORD2VEC_TEXT = "3 2\nking 1 0.5\n春 -2e-3 4\n7 0 1\n"


@pytest.fixture(scope="module")
def call_gensim():
    """Yield a function that calls a function of gensim_oracle.py by name, in a subprocess with gensim installed."""
    if not (interpreter := os.environ.get("NNLIB_GENSIM_PYTHON")):
        pytest.skip("needs NNLIB_GENSIM_PYTHON, a Python that has gensim; `make gensim test` provides one")
    command = [interpreter, ROOT / "tests/gensim_oracle.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call_function(function_name, *arguments, **options):
            print(json.dumps([function_name, arguments, options]), file=process.stdin, flush=True)
            response = process.stdout.readline()
            assert response, f"gensim_oracle.py exited during {function_name}; its traceback is on stderr"
            return json.loads(response)

        yield call_function


def bind_vectors(call_gensim, vectors):
    """Return a function that calls a method of gensim's `KeyedVectors` by name, on a copy of `vectors`."""
    return partial(call_gensim, "call_method", vectors.tokens, vectors.vectors.tolist())


def assert_neighbours_equal(actual, expected):
    assert [token for token, _ in actual] == [token for token, _ in expected]
    assert [score for _, score in actual] == pytest.approx([score for _, score in expected], abs=1e-6)


@given(st.permutations(TOKENS), st.integers(1, 95))
def test_queries_match_gensim(call_gensim, tokens, k):
    a, b, c, *_ = tokens
    call_method = bind_vectors(call_gensim, VECTORS)
    assert VECTORS.similarity(a, b) == pytest.approx(call_method("similarity", a, b), abs=1e-6)
    assert_neighbours_equal(VECTORS.neighbours(a, k), call_method("most_similar", a, topn=k))
    assert_neighbours_equal(
        VECTORS.neighbours(a, 5, limit=50), call_method("most_similar", a, topn=5, restrict_vocab=50)
    )
    assert_neighbours_equal(VECTORS.neighbours([a, b], k)[1], call_method("most_similar", b, topn=k))
    query = VECTORS[a] + 1
    assert_neighbours_equal(
        VECTORS.neighbours(query, k), call_method("similar_by_vector", vector=query.tolist(), topn=k)
    )
    assert_neighbours_equal(VECTORS.analogy(a, b, c, k), call_method("most_similar", [b, c], [a], topn=k))


def test_neighbours_handle_a_zero_vector_and_k_above_the_vocabulary_size():
    assert WordVectors("abc", [[1, 0], [0, 0], [-1, 0]]).neighbours("a") == [("b", 0), ("c", -1)]


def test_unknown_token_raises_with_close_matches():
    with pytest.raises(KeyError, match=r"'thee'.*'the'"):
        VECTORS["thee"]


def test_embedding_rows_are_matched_by_token():
    layer = VECTORS.embedding(Vocabulary(["w5", "new", "the"], "word"), trainable=False)
    np.testing.assert_array_equal(layer.W.get_value()[[1, 3]], VECTORS[["w5", "the"]])
    assert layer.params == []


def test_embedding_uses_the_ids_of_a_mapping():
    np.testing.assert_array_equal(VECTORS.embedding({"the": 1, "w5": 0}).W.get_value(), VECTORS[["w5", "the"]])


def test_embedding_without_a_known_token_raises():
    with pytest.raises(ValueError, match="None of the 2"):
        VECTORS.embedding(["x", "y"])


@pytest.mark.parametrize("limit", [300, 300_000])
def test_evaluation_scores_match_gensim(call_gensim, limit):
    questions = call_gensim("get_data_path", "questions-words.txt")
    pairs = call_gensim("get_data_path", "wordsim353.tsv")
    with open(questions) as questions_file, open(pairs) as pairs_file:
        lines = [line.split() for line in questions_file][:1500]
        word_pairs = [line.split()[:2] for line in pairs_file][2:150]
    # The vector offset from `a` to `b` is nearly constant, so that some analogy predictions are correct.
    rows = {}
    for index, (a, b) in enumerate([line[:2] for line in lines if len(line) == 4] + word_pairs):
        rows.setdefault(a, draw_normal(8, seed=index))
        rows.setdefault(b, rows[a] + 1 + draw_normal(8, seed=9999 + index) / 2)
    rows |= {token.swapcase(): row + 0.01 for token, row in list(rows.items())[::5]}
    vectors = WordVectors(list(rows)[::-1], list(rows.values())[::-1])
    call_method = bind_vectors(call_gensim, vectors)
    accuracy, sections = call_method("evaluate_word_analogies", questions, limit)
    evaluated_count = len(sections[-1]["correct"] + sections[-1]["incorrect"])
    assert 0.05 < accuracy < 0.95
    assert evaluate_analogies(vectors, questions, limit) == (accuracy, evaluated_count, 19_544 - evaluated_count)
    pearson, spearman, _ = call_method("evaluate_word_pairs", pairs, restrict_vocab=limit)
    assert evaluate_pairs(vectors, pairs, limit)[:2] == pytest.approx((spearman[0], pearson[0]), abs=1e-4)


PAIR_VECTORS = WordVectors(["a", "b", "é", "1,5"], draw_normal(4, 3))
PAIRS = "a\tb\t1\na\té\t2\nb\t1,5\t4\n"


@pytest.mark.parametrize(
    "text",
    [
        'one,two,rating,\na,b,1,\na,é,2,\nb,"1,5",4,\n,,,\n',
        "a;b;1\na;é;2\nb;1,5;4\n",
        PAIRS.replace("é", "e\u0301"),
        "a;b;0,5\na;é;1\nb;1,5;2,0\n",
        "Word similarity ratings\nscore\tone\ttwo\n1\ta\tb\n2\ta\té\n4\tb\t1,5\n",
        'Word 1, Word 2, Rating\na, b, 1\na, é, 2\nb, "1,5", 4\n',
        "a b 0,5\na é 1\nb 1,5 2,0\n",
        'Word 1,Word 2,Human (mean),1,2\na,b,1,9,3\na,é,2,1,1\nb,"1,5",4,5,5\n',
        "word1\tword2\tPOS\tSimLex999\tSD(SimLex)\na\tb\tN\t1\t7\na\té\tN\t2\t3\nb\t1,5\tV\t4\t5\n",
        "a b 1 0 2\na é 2 3 1\nb 1,5 4 4 4\n",
        "Ratings\n\tone\ttwo\tvalue\n0\ta\tb\t1\n1\ta\té\t2\n2\tb\t1,5\t4\n",
    ],
    ids=[
        "from a spreadsheet",
        "semicolons",
        "decomposed accents",
        "decimal commas",
        "rating first",
        "spaces after commas",
        "spaces and decimal commas",
        "WordSim-353",
        "SimLex-999",
        "mean and ratings",
        "title and index",
    ],
)
def test_pair_file_layout_does_not_change_the_score(tmp_path, text):
    (tmp_path / "pairs").write_bytes(text.encode())
    similarities = [PAIR_VECTORS.similarity(*pair) for pair in [("a", "b"), ("a", "é"), ("b", "1,5")]]
    expected = np.corrcoef([1, 2, 4], similarities)[0, 1], 3, 0
    assert evaluate_pairs(PAIR_VECTORS, tmp_path / "pairs")[1:] == pytest.approx(expected)


@pytest.mark.parametrize("column", [3, "y"])
def test_several_numeric_columns_require_the_column_argument(tmp_path, column):
    (tmp_path / "clean").write_text(PAIRS, "utf-8")
    (tmp_path / "pairs").write_text("one;two;x;y\na;b;9;1\na;é;3;2\nb;1,5;5;4\n", "utf-8")
    with pytest.raises(ValueError, match="column='x'"):
        evaluate_pairs(PAIR_VECTORS, tmp_path / "pairs")
    actual = evaluate_pairs(PAIR_VECTORS, tmp_path / "pairs", column=column)
    assert actual == evaluate_pairs(PAIR_VECTORS, tmp_path / "clean")


@pytest.mark.parametrize(
    ("text", "message"), [("a,b,1,5\na,é,2\n", "needs quotes"), ("a;b;1,250\na;é;900\n", "decimals or thousands")]
)
def test_ambiguous_comma_in_a_rating_raises(tmp_path, text, message):
    (tmp_path / "pairs").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        evaluate_pairs(PAIR_VECTORS, tmp_path / "pairs")


@pytest.mark.parametrize("rating", ["1x", "n/a", "NaN", "", "#DIV/0!"])
def test_invalid_rating_on_the_first_line_is_not_parsed_as_a_header(tmp_path, rating):
    (tmp_path / "pairs").write_bytes(PAIRS.replace("1", rating, 1).encode())
    with pytest.raises(ValueError, match="Line 1"):
        evaluate_pairs(PAIR_VECTORS, tmp_path / "pairs")


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("v.txt", None, {}),
        ("v.txt.gz", None, {}),
        ("v.bin", None, {"binary": True}),
        ("v.bin.bz2", None, {"binary": True}),
        ("glove.txt", "glove", {"no_header": True}),
    ],
)
def test_files_round_trip_through_gensim(call_gensim, tmp_path, name, format, options):
    save(VECTORS, tmp_path / name, format)
    tokens, vectors = call_gensim("load_vectors", str(tmp_path / name), **options)
    assert tokens == TOKENS
    np.testing.assert_array_equal(vectors, VECTORS.vectors)
    call_method = bind_vectors(call_gensim, VECTORS)
    call_method("save_word2vec_format", str(tmp_path / name), binary="binary" in options, write_header=not format)
    for limit in (None, 5):
        loaded = load(tmp_path / name, limit=limit)
        assert loaded.tokens == TOKENS[:limit]
        np.testing.assert_array_equal(loaded.vectors, VECTORS.vectors[:limit])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + WORD2VEC_TEXT,
        WORD2VEC_TEXT.replace("\n", " \r\n"),
        WORD2VEC_TEXT.replace("\n", "\n\n").rstrip(),
        WORD2VEC_TEXT.replace(" ", "\t"),
        WORD2VEC_TEXT[4:],
        WORD2VEC_TEXT[4:] + "king 9 9\n",
    ],
    ids=["bom", "crlf and spaces", "blank lines", "tabs", "glove", "listed twice"],
)
def test_text_file_layout_does_not_change_the_vectors(tmp_path, text):
    (tmp_path / "v").write_bytes(text.encode())
    loaded = load(tmp_path / "v")
    assert loaded.tokens == ["king", "春", "7"]
    np.testing.assert_array_equal(loaded.vectors, np.float32([[1, 0.5], [-2e-3, 4], [0, 1]]))


def test_glove_token_may_contain_spaces(tmp_path):
    (tmp_path / "v").write_text("a 1 2\n. . . 3 4\n")
    assert load(tmp_path / "v")[". . ."].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("v", b"", "no vectors"),
        ("v", WORD2VEC_TEXT[:-6].encode(), r"declares shape \(3, 2\)"),
        ("v", WORD2VEC_TEXT.replace(" 4", "").encode(), "Line 3"),
        ("v", WORD2VEC_TEXT.replace(" 4", " 4 5").encode(), "Line 3"),
        ("v", WORD2VEC_TEXT.replace("0.5", "0,5").encode(), "Line 2"),
        ("v", WORD2VEC_TEXT.replace("0.5", "nan").encode(), "'king' contains NaN"),
        ("v", WORD2VEC_TEXT.encode("gb18030"), "encoding option"),
        ("v", b"99999999999 99999999999\na 1\n", "Line 2"),
        ("v.bin", b"99999999999 99999999999\na 1234", "truncated"),
        ("v.bin", b"2 1\na 1234", r"declares shape \(2, 1\)"),
        ("v.bin", b"<html>", "should begin"),
    ],
)
def test_malformed_file_raises(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize("token", [" ", "\n", "two words", ""])
def test_unsupported_token_raises_before_writing(tmp_path, token):
    with pytest.raises(ValueError, match="cannot store"):
        save(WordVectors(["a", token], np.eye(2)), tmp_path / "v.txt")
    assert not list(tmp_path.iterdir())
