import json
import re

import numpy as np
import pytest
from support import ROOT, get_data_directory, run_python

import nnlib


def run_mnist(output_directory, *options, script="mnist_softmax.py"):
    lines = run_python(ROOT / "examples" / script, "--out", output_directory, *options).stdout.splitlines()
    return lines, float(re.fullmatch(r"test accuracy (0\.\d{4})", lines[-1])[1])


@pytest.mark.optimized
def test_mnist_softmax_trains_on_the_sample(tmp_path):
    lines, accuracy = run_mnist(tmp_path, "--sample", "--epochs", 5)
    assert sum(line.startswith("epoch") for line in lines) == 5
    assert {file.name for file in tmp_path.glob("*.png")} == {
        "learning_curves.png",
        "weights.png",
        "confusion_matrix.png",
    }
    model, test = nnlib.load(tmp_path / "digits.safetensors"), nnlib.datasets.mnist(sample=True)[1]
    assert 0.87 < accuracy == pytest.approx(nnlib.evaluate(model, *test)["accuracy"], abs=1e-4)


@pytest.mark.optimized
def test_mnist_softmax_reaches_the_published_accuracy(tmp_path):
    runs = [run_mnist(tmp_path, "--data", get_data_directory("mnist"), "--seed", seed) for seed in range(3)]
    assert np.mean([accuracy for _, accuracy in runs]) >= 0.925


def test_mnist_softmax_reports_missing_data(tmp_path):
    result = run_python(ROOT / "examples/mnist_softmax.py", "--data", tmp_path, check=False)
    assert result.returncode == 1
    assert "train-images-idx3-ubyte.gz" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.optimized
@pytest.mark.multicore
def test_mnist_cnn_trains_on_the_sample(tmp_path):
    assert run_mnist(tmp_path, "--sample", "--epochs", 2, script="mnist_cnn.py")[1] > 0.95


def test_the_bayesian_network_fits_the_data_and_is_uncertain_outside_it():
    _, *rows, _ = run_python(ROOT / "examples/bayesian_network.py", "--draws", 100).stdout.splitlines()
    x, targets, mean, std = np.loadtxt(rows).T
    assert abs(mean - targets)[abs(x) <= 1].max() < 0.2
    assert std[abs(x) <= 1].max() < std[abs(x) == 4].min() / 2


@pytest.mark.parametrize(("unit", "model"), [("char", "lstm"), ("word", "transformer")])
def test_the_language_model_outperforms_the_unigram_baseline_and_resumes(tmp_path, unit, model):
    (tmp_path / "rhyme.txt").write_text("the cat sat on the mat\nthe dog dug in the fog\n" * 300)
    command = [ROOT / "examples/language_model.py", "rhyme.txt", "--unit", unit, "--dim", 32, "--prompt", "the cat"]
    first, second = (run_python(*command, "--model", model, cwd=tmp_path).stdout for _ in range(2))
    loss, baseline = map(float, re.search(r"held-out loss (\S+) .* unigram baseline (\S+)", first).groups())
    assert loss < baseline / 2
    assert second == re.sub(r"epoch .*\n", "", first) != first


@pytest.mark.parametrize(
    "options", [["--unit", "char", "--epochs", 2], ["--recipe", "classic", "--epochs", 1]], ids=str
)
def test_word2vec_writes_consistent_files(tmp_path, options):
    (tmp_path / "poem.txt").write_text("春眠 不觉晓\n处处 闻啼鸟\n" * 500, encoding="gb18030")
    command = [ROOT / "examples/word2vec.py", "poem.txt", "--out", ".", "--encoding", "gb18030", "--no-plot", *options]
    assert "处: " in run_python(*command, cwd=tmp_path, PYTHONUTF8="1").stdout
    ids, tokens = (json.loads((tmp_path / f"{name}dictionary.json").read_bytes()) for name in ("", "reversed_"))
    assert "处" in (tmp_path / "dictionary.json").read_text("utf-8")
    assert list(ids.items()) == [(token, int(index)) for index, token in tokens.items()]
    table, vectors = np.load(tmp_path / "embedding.npy"), nnlib.vectors.load(tmp_path / "vectors.txt")
    assert (ids["UNK"], len(table), len(vectors)) == (0, len(ids), 10)
    np.testing.assert_array_equal(table[[ids[token] for token in vectors]], vectors.vectors)


def test_mnist_onnx_predicts_in_onnxruntime(tmp_path):
    lines, accuracy = run_mnist(tmp_path, "--sample", "--epochs", 1, script="mnist_onnx.py")
    assert float(lines[-2].split()[-1]) < 1e-4
    assert accuracy > 0.75
