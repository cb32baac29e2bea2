"""Rebuild the learned files in nnlib/poetry/data from 钦定词谱, the training set of the ci, and the shi."""

import argparse
import json
import lzma
from pathlib import Path

import nnlib
from nnlib.poetry.catalog_learning import CatalogLearner
from nnlib.poetry.rhyme_books import DATA_DIRECTORY
from nnlib.poetry.themes import learn_associations
from nnlib.poetry.training_data import split_poems

CI_WEIGHT = 2  # the weight of a ci relative to a shi in `learn_associations`

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("book", type=Path, help="钦定词谱, as described in nnlib/poetry/data/README.md")
args = parser.parse_args()

ci_poems = split_poems(nnlib.datasets.song_ci())[0]
shi_poems = nnlib.datasets.shi()
learner = CatalogLearner(json.loads(lzma.decompress(args.book.read_bytes())), ci_poems)
contents_by_name = {
    "catalog": learner.build_catalog(),
    "usage": learner.learn_usage(shi_poems),
    "themes": learn_associations([*ci_poems, *shi_poems], [CI_WEIGHT] * len(ci_poems) + [1] * len(shi_poems)),
}
for name, contents in contents_by_name.items():
    text = json.dumps(contents, ensure_ascii=False, separators=(",", ":"))
    (DATA_DIRECTORY / f"{name}.json.xz").write_bytes(lzma.compress(text.encode()))
