"""Helpers that run exported models in onnxruntime. Run this module as a script to compare many random graphs:

python tests/exported_models.py --start 0 --count 2000
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import random_graphs
from differential import assert_same_array, run_reference

import nnlib


class ExportedModel:
    """The result of `export_onnx(model, path, *args, **kwargs)`, validated by `onnx.checker`."""

    def __init__(self, model, *args, **kwargs):
        with tempfile.TemporaryDirectory() as directory:
            nnlib.export_onnx(model, path := Path(directory, "model.onnx"), *args, **kwargs)
            self.proto = onnx.load(path)
        onnx.checker.check_model(self.proto, full_check=True)
        self.session = create_session(self.proto.SerializeToString())
        self.input_names = [x.name for x in self.session.get_inputs()]
        self.output_names = [x.name for x in self.session.get_outputs()]

    def run(self, *arrays):
        return self.session.run(None, dict(zip(self.input_names, map(np.asarray, arrays), strict=True)))

    def list_operators(self):
        return list(iter_operators(self.proto.graph))


def create_session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(source, options)


def iter_operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from iter_operators(attribute.g)


def compare_graph(seed):
    """Assert that the exported random graph for `seed` matches PyTensor's Python linker."""
    generator = random_graphs.GraphGenerator(seed)
    outputs, options = generator.build_graph()
    outputs += options.pop("updates", {}).values()
    inputs = generator.inputs
    expected = run_reference(inputs, outputs, **options)
    actual = ExportedModel(nnlib.function(list(inputs), outputs, training=False, **options)).run(*inputs.values())
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_array(*pair, tolerance=1e-7, label=f"seed {seed}, result {index}")


if __name__ == "__main__":
    sys.exit(random_graphs.main(compare_graph))
