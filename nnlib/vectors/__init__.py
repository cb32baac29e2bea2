"""Word vectors: skip-gram and CBOW training, similarity queries, evaluation and file formats."""

from nnlib.vectors.evaluation import evaluate_analogies, evaluate_pairs
from nnlib.vectors.formats import load, save
from nnlib.vectors.word2vec import train
from nnlib.vectors.word_vectors import WordVectors

__all__ = ["WordVectors", "evaluate_analogies", "evaluate_pairs", "load", "save", "train"]
