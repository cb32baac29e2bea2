"""Compare generated poems with held-out corpus poems, and print a table of metrics for each model."""

import argparse
import sys
from pathlib import Path

import nnlib
from nnlib.poetry import evaluate_poet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", type=Path, metavar="DIR", help="from train.py (default: the bundled model)")
parser.add_argument("--corpus", type=Path, help="the poems that they were trained on (default: Song ci)")
parser.add_argument("--shi", action="store_true", help="also look for clauses that are copied from the shi")
parser.add_argument("--tunes", type=int, default=25, metavar="N", help="the number of common tunes (default: 25)")
parser.add_argument("--count", type=int, default=200, metavar="N", help="poems for each row (default: 200)")
parser.add_argument("--seed", type=int, default=0, metavar="N")
args = parser.parse_args()

try:
    poems = nnlib.datasets.song_ci(args.corpus)
    shi = nnlib.datasets.shi() if args.shi else []
    for model in args.models or [None]:
        rows = evaluate_poet(poems, model, other_poems=shi, count=args.count, tune_count=args.tunes, seed=args.seed)
        print(f"\n{model or 'The bundled model'}\n")
        print("| Poems | Count | In form | Tones | Book's tones | Rhymed | Distinct bigrams | Copied clauses |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for label, metrics in rows.items():
            count, *fractions = metrics.values()
            print(f"| {label} | {count} |", " | ".join(f"{fraction:.1%}" for fraction in fractions), "|")
except (OSError, ValueError) as error:
    sys.exit(str(error))
