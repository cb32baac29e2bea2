import pytensor.tensor as T
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import toposort

from nnlib import layers


def test_composite_ops_override_infer_shape():
    """`OpFromGraph.infer_shape` revisits all ancestors for each node, which takes exponential time in a deep model."""
    hidden_layers = (
        layers.Conv1D(4, 4, 2),
        layers.BatchNorm(4),
        layers.TransformerBlock(4, 2, dropout=0.1),
        layers.GRU(4, 4),
    )
    output = layers.Sequential(layers.Embedding(5, 4), *hidden_layers, layers.Logistic(4, 2))(T.lmatrix(), T.matrix())
    op_types = {type(node.op) for node in toposort([output]) if isinstance(node.op, OpFromGraph)}
    assert op_types
    assert not [op_type for op_type in op_types - {T.special.Softmax} if op_type.infer_shape is OpFromGraph.infer_shape]
