"""Sample the weights of a small network with PyMC's NUTS, and print its uncertainty inside and outside the data."""

import argparse
import sys

import numpy as np

from nnlib.layers import Dense, Sequential

try:
    import pymc as pm
except ImportError:
    sys.exit("This example needs PyMC: nnlib's 'pymc' extra.")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--draws", type=int, default=500, metavar="N", help="in each chain, after as many for tuning")
parser.add_argument("--seed", type=int, default=0, metavar="N")
args = parser.parse_args()

rng = np.random.default_rng(args.seed)
X = rng.uniform(-2, 2, (60, 1))
Y = np.sin(2 * X) + rng.normal(0, 0.2, X.shape)
X_new = np.linspace(-4, 4, 9)[:, None]

with pm.Model():
    # A weight argument accepts any graph variable, including PyMC's random variables.
    network = Sequential(
        Dense(1, 8, "tanh", W=pm.Normal("W1", shape=(1, 8)), b=pm.Normal("b1", shape=8)),
        Dense(8, 1, W=pm.Normal("W2", shape=(8, 1)), b=pm.Normal("b2", shape=1)),
    )
    pm.Normal("y", network(X), pm.HalfNormal("noise"), observed=Y)
    pm.Deterministic("curve", network(X_new)[:, 0])
    settings = {"chains": 2, "cores": 1, "random_seed": args.seed, "progressbar": sys.stderr.isatty()}
    posterior = pm.sample(args.draws, tune=args.draws, target_accept=0.9, **settings).posterior

curves = posterior["curve"].to_numpy().reshape(-1, len(X_new))
print("    x   truth    mean     std")
for x, mean, std in zip(X_new[:, 0], curves.mean(axis=0), curves.std(axis=0), strict=True):
    print(f"{x:5.1f} {np.sin(2 * x):7.2f} {mean:7.2f} {std:7.2f}")
print(f"noise {float(posterior['noise'].mean()):.2f}")
