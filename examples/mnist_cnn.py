"""Classify handwritten digits with a small convolutional network."""

import argparse
import sys
from functools import partial
from pathlib import Path

import nnlib
from nnlib.costs import softmax_cross_entropy
from nnlib.layers import BatchNorm, Conv2D, Dense, Dropout, Flatten, Logistic, MaxPool2D, Reshape, Sequential, relu
from nnlib.optimizers import adamw, cosine_decay, warmup

BATCH_SIZE = 100

parser = argparse.ArgumentParser(description=__doc__)
source = parser.add_mutually_exclusive_group()
source.add_argument(
    "--data", metavar="DIR", help="a directory of IDX files (default: $NNLIB_DATA/mnist, or a download)"
)
source.add_argument("--sample", action="store_true", help="use 5,000 digits that need no network")
parser.add_argument("--epochs", type=int, default=6, metavar="N")
parser.add_argument("--seed", type=int, default=0, metavar="N")
parser.add_argument("--out", type=Path, default=Path("out/mnist_cnn"), metavar="DIR", help="for plots and model")
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")

try:
    nnlib.seed(args.seed)
    (X_train, Y_train), (X_test, Y_test) = nnlib.datasets.mnist(args.data, sample=args.sample)
    args.out.mkdir(parents=True, exist_ok=True)
except (OSError, ValueError, ImportError) as error:
    sys.exit(str(error))

model = Sequential(
    Reshape(28, 28, 1),
    *(Conv2D(1, 32, 5, b=None), MaxPool2D(), BatchNorm(32), relu),
    *(Conv2D(32, 64, 5, b=None), MaxPool2D(), BatchNorm(64), relu),
    *(Flatten(), Dropout(0.25), Dense(4 * 4 * 64, 256, relu)),
    *(Dropout(0.25), Logistic(256, 10)),
)
print(nnlib.summary(model, X_train[:BATCH_SIZE]))


def print_epoch(run: nnlib.training.Run) -> None:
    latest = (f"{name.replace('val', 'test')} {values[-1]:.4f}" for name, values in run.history.items())
    print(f"epoch {run.epoch:2}", *latest, sep="   ", flush=True)


# The test set is only monitored: it selects neither the number of epochs nor any other hyperparameter.
steps = max(args.epochs * len(X_train) // BATCH_SIZE, 1)
history = nnlib.fit(
    model,
    X_train,
    Y_train,
    optimizer=partial(adamw, learning_rate=warmup(cosine_decay(0.003, steps), 1 + steps // 30), weight_decay=0.1),
    loss=partial(softmax_cross_entropy, label_smoothing=0.1),
    epochs=args.epochs,
    batch_size=BATCH_SIZE,
    validation=(X_test, Y_test),
    callbacks=[print_epoch],
)

nnlib.save(model, args.out / "digits.safetensors")
curves = {name.replace("val", "test"): values for name, values in history.items()}
nnlib.plots.learning_curves(curves).savefig(args.out / "learning_curves.png")
nnlib.plots.confusion_matrix(Y_test, nnlib.predict(model, X_test).argmax(1)).savefig(args.out / "confusion_matrix.png")
print(f"wrote the model and two plots to {args.out}")
print(f"test accuracy {history['val_accuracy'][-1]:.4f}")
