"""Benchmark nnlib against other libraries on CPU, and print the table of docs/speed.md."""

import argparse
import os

import cnn_and_transformer
import components
import feedforward
import harness
import inference_and_io
import language_models
import onnx_export
import poetry_training
import sequence_labeling
import sklearn_estimators
import word_vectors

CASES = [
    *feedforward.CASES,
    *cnn_and_transformer.CASES,
    *language_models.CASES,
    *word_vectors.CASES,
    *poetry_training.CASES,
    *components.CASES,
    *sequence_labeling.CASES,
    *inference_and_io.CASES,
    *onnx_export.CASES,
    *sklearn_estimators.CASES,
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keywords", nargs="*", help="run only the cases whose names contain one of these")
    keywords = parser.parse_args().keywords
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
    harness.run_benchmarks(CASES, keywords)
