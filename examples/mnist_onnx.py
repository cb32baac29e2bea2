"""Train a digit classifier, export it to ONNX, and predict in a process that imports only NumPy and onnxruntime."""

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import nnlib
from nnlib.layers import Dense, Dropout, Logistic, Sequential
from nnlib.optimizers import adam

#: The complete inference program for the exported model.
SERVING_PROGRAM = """
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("digits.onnx")
(probabilities,) = session.run(None, {"X": np.load("images.npy")})
np.save("probabilities.npy", probabilities)
"""

parser = argparse.ArgumentParser(description=__doc__)
source = parser.add_mutually_exclusive_group()
source.add_argument(
    "--data", metavar="DIR", help="a directory of IDX files (default: $NNLIB_DATA/mnist, or a download)"
)
source.add_argument("--sample", action="store_true", help="use 5,000 digits that need no network")
parser.add_argument("--epochs", type=int, default=5, metavar="N")
parser.add_argument("--seed", type=int, default=0, metavar="N")
parser.add_argument("--out", type=Path, default=Path("out/mnist_onnx"), metavar="DIR", help="for model and arrays")
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")
if missing_packages := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
    sys.exit(f"This example needs more packages: pip install {' '.join(missing_packages)}")

try:
    nnlib.seed(args.seed)
    (X_train, Y_train), (X_test, Y_test) = nnlib.datasets.mnist(args.data, sample=args.sample)
    args.out.mkdir(parents=True, exist_ok=True)
except (OSError, ValueError, ImportError) as error:
    sys.exit(str(error))

model = Sequential(Dense(784, 256, "relu"), Dropout(0.2), Logistic(256, 10))
nnlib.fit(model, X_train, Y_train, optimizer=adam, epochs=args.epochs, batch_size=100)
nnlib.export_onnx(model, args.out / "digits.onnx", X_train[:1])
print(f"wrote {args.out / 'digits.onnx'}")

np.save(args.out / "images.npy", X_test)
subprocess.run([sys.executable, "-c", SERVING_PROGRAM], cwd=args.out, check=True)
probabilities = np.load(args.out / "probabilities.npy")
print(f"largest difference from nnlib.predict {abs(probabilities - nnlib.predict(model, X_test)).max():.1e}")
print(f"test accuracy {np.mean(probabilities.argmax(axis=1) == Y_test):.4f}")
