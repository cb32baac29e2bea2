"""Train the poetry model. Rerun the same command to resume training."""

import argparse
import sys
from functools import partial
from pathlib import Path

import nnlib
from nnlib.poetry import train_poet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", nargs="?", type=Path, help="poems, as text blocks or JSON (default: Song ci)")
parser.add_argument("--out", type=Path, required=True, metavar="DIR")
parser.add_argument("--recipe", metavar="NAME", help="classic, quick (the default), best, long, form, pretrain or ci")
parser.add_argument("--fine-tune", action="store_true", help="adapt the bundled model, or --base, to the corpus")
parser.add_argument("--base", type=Path, metavar="DIR", help="the trained model to start from")
parser.add_argument("--embedding", type=Path, metavar="DIR", help="start from the vectors in word2vec.py's --out")
parser.add_argument("--no-penalty", action="store_true", help="the classic recipe without its logit-variance penalty")
parser.add_argument("--epochs", type=int, metavar="N", help="default: the recipe's own")
parser.add_argument("--max-steps", type=int, metavar="N", help="stop early, without changing the learning rates")
parser.add_argument("--half", action="store_true", help="save the model in float16, at half the size")
parser.add_argument("--encoding", default="utf-8", metavar="E")
parser.add_argument("--errors", choices=["strict", "replace", "ignore"], default="strict", help="for undecodable bytes")
parser.add_argument("--seed", type=int, default=0, metavar="N")
args = parser.parse_args()

sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not support Chinese characters
try:
    loss = train_poet(
        nnlib.datasets.song_ci(args.corpus, encoding=args.encoding, errors=args.errors),
        args.out,
        args.recipe,
        fine_tune=args.fine_tune,
        base=args.base,
        embedding=args.embedding,
        penalty=not args.no_penalty,
        epochs=args.epochs,
        max_steps=args.max_steps,
        half=args.half,
        seed=args.seed,
        log=partial(print, flush=True),
    )
except (OSError, ValueError, FloatingPointError) as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(f"Interrupted. Run the same command to resume from {args.out}.")
print(f"test loss {loss:.4f} nats a character")
