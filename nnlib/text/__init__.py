"""Corpora, vocabularies, sequence batching, and a language model with text generation."""

from nnlib.text.batches import Buckets, Lanes, pad
from nnlib.text.corpus import Corpus
from nnlib.text.language_model import LanguageModel
from nnlib.text.vocabulary import UNK, Vocabulary

__all__ = ["UNK", "Buckets", "Corpus", "Lanes", "LanguageModel", "Vocabulary", "pad"]
