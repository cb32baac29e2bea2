"""Train a language model on a text file, and sample from the model. Rerun the command to resume training."""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np

import nnlib
from nnlib.layers import LSTM, CausalTransformer
from nnlib.optimizers import adamw, linear_decay, warmup
from nnlib.text import Corpus, Lanes, LanguageModel, Vocabulary

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=Path, help="a text file, which may end in .gz, .bz2 or .xz")
parser.add_argument("--unit", choices=["char", "word"], default="char")
parser.add_argument("--encoding", default="utf-8", metavar="E")
parser.add_argument("--errors", choices=["strict", "replace", "ignore"], default="strict", help="for undecodable bytes")
parser.add_argument("--vocab-size", type=int, default=10_000, metavar="N")
parser.add_argument("--model", choices=["lstm", "transformer"], default="lstm")
parser.add_argument("--dim", type=int, default=256, metavar="N")
parser.add_argument("--layers", type=int, default=1, metavar="N")
parser.add_argument("--epochs", type=int, default=3, metavar="N")
parser.add_argument("--seed", type=int, default=0, metavar="N")
parser.add_argument("--prompt", default="", help="what the sample continues")
parser.add_argument("--out", type=Path, metavar="DIR", help="for checkpoint and model (default: a directory in out/)")
args = parser.parse_args()
output_directory = args.out or Path("out") / f"{args.corpus.name.split('.')[0]}-{args.unit}-{args.model}"


def print_epoch(run: nnlib.training.Run) -> None:
    losses = run.history["loss"][-1], run.history["val_loss"][-1]
    print("epoch {}   loss {:.4f}   held-out loss {:.4f}".format(run.epoch, *losses), flush=True)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not support the text
    nnlib.seed(args.seed)
    corpus = Corpus(
        args.corpus, args.unit, "stream" if args.unit == "char" else "lines", args.encoding, errors=args.errors
    )
    vocabulary = Vocabulary.from_corpus(corpus, max_size=args.vocab_size)
    ids = vocabulary.encode(corpus)
    vocabulary.encode(args.prompt, strict=True)  # raise an error for an invalid prompt before training starts
    if len(ids) < 20:
        raise ValueError(f"{args.corpus} has {len(ids)} tokens, too few for a 5% validation split.")
    train_ids, validation_ids = np.split(ids, [len(ids) - len(ids) // 20])
    print(
        f"{len(train_ids)} tokens to train on, {len(validation_ids)} held out, {len(vocabulary)} distinct tokens",
        flush=True,
    )

    # Reduce `batch_size` for a short corpus, so that each epoch has enough steps.
    train = Lanes(train_ids, batch_size=int(np.clip(len(train_ids) // 3200, 1, 32)), steps=32)
    validation = Lanes(validation_ids, batch_size=min(train.batch_size, 10), steps=64)
    recurrent_layer = LSTM if args.model == "lstm" else partial(CausalTransformer, window=32)
    model = LanguageModel(vocabulary, args.dim, n_layers=args.layers, recurrent=recurrent_layer, tied=True, dropout=0.1)
    steps = args.epochs * len(train)
    rate = warmup(
        linear_decay(0.004 if args.model == "lstm" else 0.002, steps, final=0.0002), steps=min(100, 1 + steps // 10)
    )
    nnlib.fit(
        model,
        train,
        optimizer=partial(adamw, learning_rate=rate, weight_decay=0.1),
        epochs=args.epochs,
        clip_norm=1.0,
        validation=validation,
        callbacks=[print_epoch],
        checkpoint=output_directory / "checkpoint.safetensors",
    )
    nnlib.save(model, output_directory / "model.safetensors")

    # The baseline is a unigram model with add-one smoothing.
    counts = np.bincount(train_ids, minlength=len(vocabulary)) + 1
    unigram = -np.log(counts / counts.sum())[validation_ids].mean()
    result = nnlib.evaluate(model, validation)
    print(f"held-out loss {result['loss']:.4f} (perplexity {result['perplexity']:.1f}), unigram baseline {unigram:.4f}")
    sample = model.generate(args.prompt, 200, temperature=0.8, seed=args.seed)
    print("\n" + ("" if args.unit == "char" else " ").join([args.prompt, sample]).strip())


try:
    main()
except (OSError, ValueError) as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(f"Interrupted. Run the same command to resume from {output_directory}.")
