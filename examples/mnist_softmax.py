"""Classify handwritten digits with softmax regression, written as an explicit graph."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytensor.tensor as T

import nnlib
from nnlib.initializers import Normal
from nnlib.layers import Logistic
from nnlib.metrics import accuracy
from nnlib.optimizers import adadelta

BATCH_SIZE = 32

parser = argparse.ArgumentParser(description=__doc__)
source = parser.add_mutually_exclusive_group()
source.add_argument(
    "--data", metavar="DIR", help="a directory of IDX files (default: $NNLIB_DATA/mnist, or a download)"
)
source.add_argument("--sample", action="store_true", help="use 5,000 digits that need no network")
parser.add_argument("--epochs", type=int, default=30, metavar="N")
parser.add_argument("--seed", type=int, default=0, metavar="N")
parser.add_argument("--out", type=Path, default=Path("out/mnist_softmax"), metavar="DIR", help="for plots and model")
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")

try:
    nnlib.seed(args.seed)
    (X_train, Y_train), (X_test, Y_test) = nnlib.datasets.mnist(args.data, sample=args.sample)
    args.out.mkdir(parents=True, exist_ok=True)
except (OSError, ValueError, ImportError) as error:
    sys.exit(str(error))

# The graph: p = softmax(x W + b), and the mean of -log p[y] with each term capped at -log 0.001.
x, y = T.matrix("pixels"), T.ivector("labels")
model = Logistic(784, 10, W=Normal(std=0.01))
cost = model.cost(x, y, min_probability=1e-3)
metrics = [cost, accuracy(model(x), y)]
updates = adadelta(model.params, T.grad(cost, model.params))

# Only `train` has updates, so evaluation on the test set does not modify the weights.
train = nnlib.function([x, y], metrics, updates=updates)
test = nnlib.function([x, y], metrics)
classify = nnlib.function([x], model(x).argmax(axis=1))

history: dict[str, list[float]] = {"loss": [], "accuracy": [], "test_loss": [], "test_accuracy": []}
batch_sizes = [len(rows) for _, rows in nnlib.batching.get_minibatches_idx(len(X_train), BATCH_SIZE)]
for epoch in range(1, args.epochs + 1):
    per_batch = train.epoch(X_train, Y_train, batch_size=BATCH_SIZE, shuffle=True)
    values = [*np.average(per_batch, axis=1, weights=batch_sizes), *test(X_test, Y_test)]
    for name, value in zip(history, values, strict=True):
        history[name].append(float(value))
    print(f"epoch {epoch:2}", *(f"{name} {values[-1]:.4f}" for name, values in history.items()), sep="   ")

nnlib.save(model, args.out / "digits.safetensors")
nnlib.plots.learning_curves(history).savefig(args.out / "learning_curves.png")
# Softmax is invariant to the mean of the ten columns of `W`, so that mean is subtracted before plotting.
W = model.W.get_value()
nnlib.plots.weight_images(W - W.mean(axis=1, keepdims=True), (28, 28)).savefig(args.out / "weights.png")
nnlib.plots.confusion_matrix(Y_test, classify(X_test)).savefig(args.out / "confusion_matrix.png")
print(f"wrote the model and three plots to {args.out}")
print(f"test accuracy {history['test_accuracy'][-1]:.4f}")
