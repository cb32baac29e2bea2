"""Seeded random graphs, compared with PyTensor's Python linker. To compare many graphs, run:

JAX_DISABLE_MOST_OPTIMIZATIONS=1 python tests/random_graphs.py --start 0 --count 10000
"""

import argparse
import sys

import numpy as np
import pytensor
import pytensor.tensor as T
from differential import Inputs, assert_same_array, build_scan, run_reference
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional import ifelse
from pytensor.gradient import pushforward
from pytensor.scan.utils import until

import nnlib

# Each operation maps matrices `a` and `b` of equal shape, and one index per row `i`, to a matrix of that shape.
SMOOTH_OPERATIONS = [
    lambda a, b, i: a + b,
    lambda a, b, i: a - 2 * b,
    lambda a, b, i: a * b,
    lambda a, b, i: a / (1 + b**2),
    lambda a, b, i: -a,
    lambda a, b, i: T.tanh(a),
    lambda a, b, i: T.sin(a) * T.cos(b),
    lambda a, b, i: T.sigmoid(a),
    lambda a, b, i: 1 - T.sigmoid(a),
    lambda a, b, i: T.softplus(a),
    lambda a, b, i: T.exp(T.tanh(a)),
    lambda a, b, i: T.log(1 + a**2),
    lambda a, b, i: T.sqrt(1 + T.square(a)),
    lambda a, b, i: T.erf(a),
    lambda a, b, i: T.logaddexp(a, b),
    lambda a, b, i: T.special.softmax(a, axis=1),
    lambda a, b, i: T.log(T.special.softmax(T.tanh(a), axis=0)),
    lambda a, b, i: b * T.log(T.sigmoid(T.tanh(a))[::-1]),
    lambda a, b, i: b * T.log(1 - T.sigmoid(T.tanh(a))[i]),
    lambda a, b, i: a - T.logsumexp(b, axis=1, keepdims=True),
    lambda a, b, i: a + b.sum(axis=0),
    lambda a, b, i: a * b.mean(axis=1, keepdims=True),
    lambda a, b, i: a + b.var(),
    lambda a, b, i: a / a.shape[0] + b.shape[1],
    lambda a, b, i: a.cumsum(axis=0),
    lambda a, b, i: a @ T.tanh(b.T @ a),
    lambda a, b, i: T.outer(a[:, 0], b[-1]),
    lambda a, b, i: a[::-1],
    lambda a, b, i: a[i],
    lambda a, b, i: a + b[i[0]],
    lambda a, b, i: a + b[T.arange(b.shape[0]), i % b.shape[1]][:, None],
    lambda a, b, i: a[i].inc(b),
    lambda a, b, i: a[1:].set(b[:-1]),
    lambda a, b, i: a[::-2].inc(b[0]),
    lambda a, b, i: a[i[-1], 0].set(b[0, -1]),
    lambda a, b, i: T.zeros_like(a)[-1].inc(b[0]),
    lambda a, b, i: a.T.reshape(a.shape),
    lambda a, b, i: T.concatenate([a[1:], b[:1]]),
    lambda a, b, i: T.stack([a, b]).sum(axis=0),
    lambda a, b, i: T.roll(a, 1, axis=1),
    lambda a, b, i: T.tile(a, (2, 1))[::2],
    lambda a, b, i: T.tril(a),
    lambda a, b, i: T.broadcast_to(b[0], a.shape),
    lambda a, b, i: a * T.arange(a.shape[1]) + (i // 2)[:, None],
]
# The offset 0.137 is not a short binary fraction. It avoids ties, where rounding would invert a comparison.
PIECEWISE_OPERATIONS = [
    lambda a, b, i: T.maximum(a, b + 0.137),
    lambda a, b, i: T.switch(a > 0.137, a, b),
    lambda a, b, i: T.clip(a, -0.537, 0.737),
    lambda a, b, i: abs(a + 0.137),
    lambda a, b, i: a * (b < 0.137),
    lambda a, b, i: a + T.floor(b + 0.137),
    lambda a, b, i: a * (b > 0.137).sum(axis=0),
    lambda a, b, i: ifelse(b.sum() > 0.137, a, a * b),
]


class GraphGenerator:
    """A generator of the inputs, outputs, `givens` and `updates` of one random function."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape = tuple(int(size) for size in self.rng.integers(1, 5, 2))
        self.inputs = Inputs()
        is_static = self.rng.random() < 0.3
        self.x = self.inputs.add_input(self.draw_matrix(), is_static=is_static)
        row_count = self.shape[0]
        self.indices = self.inputs.add_input(self.rng.integers(-row_count, row_count, row_count), is_static=is_static)
        self.initial_weights = self.draw_matrix()
        self.weights = self.choose_option([nnlib.shared, pytensor.shared])(self.initial_weights.copy())

    def draw_matrix(self):
        return self.rng.normal(size=self.shape)

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def apply_operations(self, operands, count):
        """Apply a chain of `count` random operations to `operands`, and return the final result.

        Each operation takes the previous result and a randomly chosen operand or intermediate result.
        """
        operands = list(operands)
        for _ in range(count):
            operation = self.choose_option(SMOOTH_OPERATIONS + PIECEWISE_OPERATIONS)
            pair = [operands[-1], self.choose_option(operands)]
            result = operation(*pair[:: self.choose_option([1, -1])], self.indices)
            operands.append(result)
        return operands[-1]

    def apply_scan(self, a, b):
        """Return a matrix computed by a randomly chosen variant of `scan`, and whether the matrix is differentiable."""

        def run_step(*operands):
            return T.specify_shape(T.tanh(self.apply_operations(operands, 1)), self.shape)

        a = T.specify_shape(a, self.shape)
        b = T.specify_shape(b, self.shape)
        sequence = T.stack([a, b, a - b])
        variant = self.choose_option(["state", "backwards", "map", "taps", "until"])
        if variant == "until":
            limit = int(self.rng.integers(5))
            states, _ = build_scan(
                lambda h, n: ([run_step(b, h), n + 1], until(n >= limit)), [], [a, np.int64(0)], n_steps=4
            )
            return states[self.choose_option([0, -1])], False
        if variant == "taps":
            states = build_scan(run_step, [], [{"initial": sequence[:2], "taps": [-2, -1]}], n_steps=3)
        elif variant == "map":
            states = build_scan(run_step, [sequence], non_sequences=[b])
        else:
            states = build_scan(run_step, [sequence], [b], go_backwards=variant == "backwards")
        return self.choose_option([lambda: states[-1], lambda: states[1], lambda: states.sum(axis=0)])(), True

    def build_graph(self):
        """Return the outputs and the keyword arguments for `nnlib.function`."""
        x = self.x
        weights = self.weights
        hidden = self.apply_operations([weights, x], self.rng.integers(1, 3))
        result = hidden
        has_gradient = True
        structure_draw = self.rng.random()
        if structure_draw < 0.12:
            result, has_gradient = self.apply_scan(hidden, weights)
        elif structure_draw < 0.16:
            inner = [hidden.type(), weights.type()]
            operation = self.choose_option(SMOOTH_OPERATIONS)
            inner.append(self.indices.type())
            result = OpFromGraph(inner, [operation(*inner)], on_unused_input="ignore")(hidden, weights, self.indices)
        result = self.apply_operations([x, weights, result], self.rng.integers(3))
        outputs = [result]
        options = {}

        update = result
        derivative_draw = self.rng.random() if has_gradient else 1
        if derivative_draw < 0.35:
            variable = self.choose_option([x, weights])
            update = T.grad(T.sin(result).sum(), variable, disconnected_inputs="ignore")
            outputs.append(update)
        elif derivative_draw < 0.4:
            outputs.append(pushforward(result, x, T.cos(x), disconnected_outputs="ignore"))
        if self.rng.random() < 0.3:
            options["updates"] = {weights: weights - 0.1 * update}
        if self.rng.random() < 0.2:
            replacement = self.inputs.add_input(self.draw_matrix())
            del self.inputs[x]
            options["givens"] = {x: T.specify_shape(T.tanh(replacement), x.type.shape)}
        return outputs, options


def compare_graph(seed):
    """Assert that the outputs and updated weights of the random graph for `seed` match the reference."""
    generator = GraphGenerator(seed)
    outputs, options = generator.build_graph()
    inputs = generator.inputs
    weights = generator.weights
    expected = [*run_reference(inputs, outputs, **options), weights.get_value()]
    weights.set_value(generator.initial_weights.copy())
    actual = [*nnlib.function(list(inputs), outputs, training=False, **options)(*inputs.values()), weights.get_value()]
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_array(*pair, tolerance=1e-7, label=f"seed {seed}, result {index}")


def main(compare_graph=compare_graph):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="the number of graphs")
    arguments = parser.parse_args()
    pytensor.config.traceback__limit = 0
    failure_count = 0
    for count, seed in enumerate(range(arguments.start, arguments.start + arguments.count), 1):
        try:
            compare_graph(seed)
        except Exception as error:
            failure_count += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
        if count % 100 == 0 or count == arguments.count:
            print(f"{count} graphs, {failure_count} failures", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
