"""Train skip-gram vectors on a text file, print nearest neighbours of frequent tokens, and save the vectors."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

import nnlib
from nnlib.batching import generate_batch
from nnlib.layers import SkipGram
from nnlib.text import UNK, Corpus, Vocabulary
from nnlib.vectors import WordVectors

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=Path, help="a text file with a document a line; it may end in .gz, .bz2 or .xz")
parser.add_argument("--out", type=Path, required=True, metavar="DIR")
parser.add_argument("--recipe", choices=["fast", "classic"], default="fast", help="classic: the tutorial's graph model")
parser.add_argument("--unit", choices=["char", "word"], help="default: word (classic: char)")
parser.add_argument("--dim", type=int, metavar="N", help="default: 100 (classic: 128)")
parser.add_argument("--window", type=int, metavar="N", help="default: 5, or 1 for characters")
parser.add_argument("--negatives", type=int, metavar="N", help="default: 5 (classic: 64)")
parser.add_argument("--sample", type=float, metavar="X", help="default: 0.0001, or more for a small corpus")
parser.add_argument("--learning-rate", type=float, metavar="X", help="default: 0.05 (classic: 1)")
parser.add_argument("--min-count", type=int, metavar="N", help="default: 5 (classic: 1)")
parser.add_argument("--vocab-size", type=int, metavar="N", help="with UNK; default: no limit (classic: 5000)")
parser.add_argument("--epochs", type=int, metavar="N", help="default: 5, or 30 for characters (classic: 400,000 steps)")
parser.add_argument("--device", metavar="D", help="such as gpu; default: the fast recipe runs on all cores")
parser.add_argument("--encoding", default="utf-8", metavar="E")
parser.add_argument("--errors", choices=["strict", "replace", "ignore"], default="strict", help="for undecodable bytes")
parser.add_argument("--seed", type=int, default=0, metavar="N")
parser.add_argument("--no-plot", action="store_true")
if (initial_args := parser.parse_args()).recipe == "classic":
    parser.set_defaults(unit="char", dim=128, window=1, negatives=64, learning_rate=1.0, min_count=1, vocab_size=5000)
else:
    parser.set_defaults(unit="word", dim=100, window=5, negatives=5, learning_rate=0.05, min_count=5, epochs=5)
    # `window` is 1, because similar characters have similar adjacent characters.
    # `epochs` is 30, because character corpora are small.
    if initial_args.unit == "char":
        parser.set_defaults(window=1, epochs=30)
args = parser.parse_args()
if args.recipe == "classic" and args.sample:
    parser.error("the classic recipe has no subsampling")


def print_epoch(epoch: int, loss: float) -> None:
    print(f"epoch {epoch}   loss {loss:.4f}", flush=True)


def train_fast_recipe(corpus: Corpus) -> WordVectors:
    names = "window", "negatives", "sample", "learning_rate", "min_count", "epochs", "device"
    settings = {name: getattr(args, name) for name in names}
    vectors = nnlib.vectors.train(corpus, args.dim, max_size=args.vocab_size, on_epoch=print_epoch, **settings)
    # The trainer skips unknown tokens, so the UNK vector is the mean of all other vectors.
    return WordVectors([UNK, *vectors], np.vstack([vectors.vectors.mean(axis=0), vectors.vectors]))


def train_classic_recipe(corpus: Corpus) -> WordVectors:
    vocabulary = Vocabulary.from_corpus(corpus, args.vocab_size, args.min_count)
    batches = generate_batch(vocabulary.encode(corpus), batch_size=128, num_skips=2, skip_window=args.window)
    centres, contexts = map(np.concatenate, zip(*batches, strict=True))
    model = SkipGram(len(vocabulary), args.dim, "nce", n_samples=args.negatives)
    nnlib.fit(
        model,
        centres,
        contexts,
        optimizer=partial(nnlib.optimizers.sgd, learning_rate=args.learning_rate),
        batch_size=128,
        shuffle=False,
        device=args.device,
        epochs=400_000 if args.epochs is None else args.epochs,
        max_steps=400_000 if args.epochs is None else None,
        callbacks=[lambda run: print_epoch(run.epoch, run.history["loss"][-1])],
    )
    return WordVectors(vocabulary, WordVectors(vocabulary, model.embedding.W.get_value()).unit_vectors)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not support the text
    nnlib.seed(args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    corpus = Corpus(args.corpus, args.unit, "lines", args.encoding, errors=args.errors)
    vectors = (train_fast_recipe if args.recipe == "fast" else train_classic_recipe)(corpus)

    dictionaries = {"dictionary": vectors.ids, "reversed_dictionary": dict(enumerate(vectors))}
    for name, dictionary in dictionaries.items():
        (args.out / f"{name}.json").write_text(json.dumps(dictionary, ensure_ascii=False, indent=1), encoding="utf-8")
    np.save(args.out / "embedding.npy", vectors.vectors)
    writable = [token for token in vectors if not token.isspace()]
    nnlib.vectors.save(WordVectors(writable, vectors[writable]), args.out / "vectors.txt")
    if len(writable) < len(vectors):
        print("vectors.txt leaves out the white-space tokens, which its format cannot hold")

    known_vectors = WordVectors(writable[1:], vectors[writable[1:]])
    for token in known_vectors.tokens[:300][:: max(min(len(known_vectors), 300) // 15, 1)]:
        print(
            f"{token}:",
            *(
                neighbour
                for neighbour, _ in known_vectors.neighbours(token, 8, limit=max(len(known_vectors) // 4, 500))
            ),
        )
    if not args.no_plot:
        frequent = known_vectors.tokens[:500]
        try:
            nnlib.plots.token_map(frequent, known_vectors[frequent]).savefig(args.out / "tsne.png")
        except (OSError, ImportError, ValueError) as error:
            print(f"There is no tsne.png. {error}", file=sys.stderr)
    print(f"wrote {len(vectors)} vectors to {args.out}")


try:
    main()
except (OSError, ValueError, FloatingPointError) as error:
    sys.exit(str(error))
