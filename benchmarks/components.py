"""A training step for each layer, cost and optimizer, at a small and a large size, in nnlib and PyTorch.

A trainable offset is added to the input of a layer or cost, so that the step also computes the input's gradient; SGD
applies the update. A layer's output is used as its output gradient. An optimizer trains an MLP with a batch so small
that the update dominates the step time. Both libraries shuffle the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import feedforward
import numpy as np
from harness import BenchmarkCase, configure_torch, make_torch_variants

LEARNING_RATE = 1e-9  # this learning rate is small enough to prevent divergence
VOCABULARY_SIZE = 70_000
ATTENTION_WINDOW = 24


class InputConfig(NamedTuple):
    batch_shape: tuple[int, ...]
    step_count: int  # the number of steps in each timed run

    @property
    def row_count(self):
        return self.step_count * self.batch_shape[0]

    @property
    def feature_count(self):
        return self.batch_shape[-1]

    def generate_inputs(self):
        return np.random.default_rng(0).standard_normal((self.row_count, *self.batch_shape[1:]), "float32")

    def generate_ids(self, id_count):
        return np.random.default_rng(0).integers(0, id_count, (self.row_count, *self.batch_shape[1:-1]))


VECTOR_INPUTS = InputConfig((24, 70), 400), InputConfig((600, 1100), 8)
SEQUENCE_INPUTS = InputConfig((6, 21, 40), 100), InputConfig((24, 150, 200), 6)
IMAGE_INPUTS = InputConfig((6, 14, 14, 12), 100), InputConfig((20, 46, 46, 56), 6)
LOGIT_INPUTS = InputConfig((24, 7), 400), InputConfig((300, 3000), 12)
#: In these configurations, `batch_shape` is the batch size followed by the layer sizes of an MLP.
MLP_INPUTS = InputConfig((12, 37, 90, 90, 7), 200), InputConfig((12, 700, 1100, 900, 70), 12)


class LayerSpec(NamedTuple):
    """A layer in both libraries. Each builder takes `nnlib.layers` or `torch.nn`, and the number of input features."""

    input_configs: tuple[InputConfig, InputConfig]
    build_nnlib_layer: Callable
    build_torch_module: Callable
    apply_torch_module: Callable = lambda module, x: module(x)


def apply_channels_first(module, x):
    """Apply `module` to a 4-D channels-first view of `x`.

    PyTorch's fastest memory format, channels-last, requires 4-D input.
    """
    return module((x if x.ndim == 4 else x[:, None]).movedim(3, 1))


def apply_recurrent_module(module, x):
    return module(x)[0]


def apply_attention(module, x, window=None):
    """Apply causal attention with four heads. A `window` enables local attention and rotary position embeddings."""
    import torch

    input_projection, output_projection = module
    batch_size, sequence_length, hidden_size = x.shape
    QKV = input_projection(x).view(batch_size, sequence_length, 3, 4, hidden_size // 4).permute(2, 0, 3, 1, 4)
    Q, K, V = QKV
    positions = torch.arange(sequence_length)
    mask = None
    if window:
        angles = positions[:, None] * 1e4 ** -torch.arange(0, 1, 8 / hidden_size)
        first_half, second_half = QKV[:2].chunk(2, -1)
        cos = angles.cos()
        sin = angles.sin()
        Q, K = torch.cat([first_half * cos - second_half * sin, first_half * sin + second_half * cos], -1)
        mask = torch.ones(sequence_length, sequence_length, dtype=bool).tril().triu(-window)
    context = torch.nn.functional.scaled_dot_product_attention(Q, K, V, mask, is_causal=not window)
    return output_projection(context.transpose(1, 2).flatten(2))


def build_attention_projections(nn, hidden_size):
    return nn.ModuleList([nn.Linear(hidden_size, 3 * hidden_size), nn.Linear(hidden_size, hidden_size)])


LAYERS = {
    "Dense, GELU": LayerSpec(
        VECTOR_INPUTS,
        lambda layers, size: layers.Dense(size, size, "gelu"),
        lambda nn, size: nn.Sequential(nn.Linear(size, size), nn.GELU()),
    ),
    "Dropout": LayerSpec(VECTOR_INPUTS, lambda layers, size: layers.Dropout(0.3), lambda nn, size: nn.Dropout(0.3)),
    "LayerNorm": LayerSpec(
        SEQUENCE_INPUTS, lambda layers, size: layers.LayerNorm(size), lambda nn, size: nn.LayerNorm(size)
    ),
    "RMSNorm": LayerSpec(SEQUENCE_INPUTS, lambda layers, size: layers.RMSNorm(size), lambda nn, size: nn.RMSNorm(size)),
    "BatchNorm": LayerSpec(
        IMAGE_INPUTS,
        lambda layers, size: layers.BatchNorm(size),
        lambda nn, size: nn.BatchNorm2d(size),
        apply_channels_first,
    ),
    "Conv1D": LayerSpec(
        SEQUENCE_INPUTS,
        lambda layers, size: layers.Conv1D(size, size, 5),
        lambda nn, size: nn.Conv2d(size, size, (1, 5)),
        apply_channels_first,
    ),
    "Conv2D, stride 2": LayerSpec(
        IMAGE_INPUTS,
        lambda layers, size: layers.Conv2D(size, 2 * size, 3, stride=2, padding=1),
        lambda nn, size: nn.Conv2d(size, 2 * size, 3, 2, 1),
        apply_channels_first,
    ),
    "Conv2D, depthwise": LayerSpec(
        IMAGE_INPUTS,
        lambda layers, size: layers.Conv2D(size, size, 3, padding=1, groups=size),
        lambda nn, size: nn.Conv2d(size, size, 3, 1, 1, groups=size),
        apply_channels_first,
    ),
    "ConvTranspose2D": LayerSpec(
        IMAGE_INPUTS,
        lambda layers, size: layers.ConvTranspose2D(size, size // 2, 4, stride=2, padding=1),
        lambda nn, size: nn.ConvTranspose2d(size, size // 2, 4, 2, 1),
        apply_channels_first,
    ),
    "MaxPool2D": LayerSpec(
        IMAGE_INPUTS,
        lambda layers, size: layers.MaxPool2D(3, stride=2),
        lambda nn, size: nn.MaxPool2d(3, 2),
        apply_channels_first,
    ),
    "AveragePool2D": LayerSpec(
        IMAGE_INPUTS,
        lambda layers, size: layers.AveragePool2D(),
        lambda nn, size: nn.AvgPool2d(2),
        apply_channels_first,
    ),
    "GlobalMaxPool": LayerSpec(
        SEQUENCE_INPUTS,
        lambda layers, size: layers.GlobalMaxPool(),
        lambda nn, size: nn.AdaptiveMaxPool2d(1),
        apply_channels_first,
    ),
    "LearnedPositions": LayerSpec(
        SEQUENCE_INPUTS,
        lambda layers, size: layers.LearnedPositions(160, size),
        lambda nn, size: nn.Embedding(160, size),
        lambda module, x: x + module.weight[: x.shape[1]],
    ),
    "RNN": LayerSpec(
        SEQUENCE_INPUTS,
        lambda layers, size: layers.RNN(size, size),
        lambda nn, size: nn.RNN(size, size, batch_first=True),
        apply_recurrent_module,
    ),
    **{
        f"{class_name}, bidirectional": LayerSpec(
            SEQUENCE_INPUTS,
            lambda layers, size, class_name=class_name: getattr(layers, class_name)(
                size, size // 2, bidirectional=True
            ),
            lambda nn, size, class_name=class_name: getattr(nn, class_name)(
                size, size // 2, batch_first=True, bidirectional=True
            ),
            apply_recurrent_module,
        )
        for class_name in ("GRU", "LSTM")
    },
    "attention, causal": LayerSpec(
        SEQUENCE_INPUTS,
        lambda layers, size: layers.MultiHeadAttention(size, 4, causal=True),
        build_attention_projections,
        apply_attention,
    ),
    "attention, window": LayerSpec(
        SEQUENCE_INPUTS,
        lambda layers, size: layers.MultiHeadAttention(size, 4, causal=True, window=ATTENTION_WINDOW, rotary=True),
        build_attention_projections,
        partial(apply_attention, window=ATTENTION_WINDOW),
    ),
}


def generate_labels(config):
    return config.generate_ids(config.feature_count)


def generate_probabilities(config):
    return config.generate_inputs() % 1


class CostSpec(NamedTuple):
    """A cost in both libraries. Each getter takes `nnlib.costs` or `torch.nn.functional`, and returns the function."""

    generate_targets: Callable | None  # None for a penalty, which has no targets
    get_nnlib_cost: Callable
    get_torch_cost: Callable


class OptimizerSpec(NamedTuple):
    get_nnlib_optimizer: Callable  # called with the module `nnlib.optimizers`
    build_torch_optimizer: Callable  # called with the module `torch.optim` and the model parameters


COSTS = {
    "softmax_cross_entropy": CostSpec(
        generate_labels, lambda costs: costs.softmax_cross_entropy, lambda F: F.cross_entropy
    ),
    "softmax_cross_entropy, smoothed": CostSpec(
        generate_labels,
        lambda costs: partial(costs.softmax_cross_entropy, label_smoothing=0.1),
        lambda F: partial(F.cross_entropy, label_smoothing=0.1),
    ),
    "binary_cross_entropy": CostSpec(
        generate_probabilities, lambda costs: costs.binary_cross_entropy, lambda F: F.binary_cross_entropy_with_logits
    ),
    "squared_error": CostSpec(generate_probabilities, lambda costs: costs.squared_error, lambda F: F.mse_loss),
    "huber": CostSpec(generate_probabilities, lambda costs: costs.huber, lambda F: F.huber_loss),
    "logit_variance_penalty": CostSpec(
        None,
        lambda costs: costs.logit_variance_penalty,
        lambda F: lambda x: 10 / (1 + x.var(-1, correction=0).mean()),
    ),
    "l1_penalty": CostSpec(None, lambda costs: costs.l1_penalty, lambda F: lambda x: x.abs().sum()),
    "l2_penalty": CostSpec(None, lambda costs: costs.l2_penalty, lambda F: lambda x: x.ravel() @ x.ravel()),
}


class TorchMuon:
    """An optimizer that applies PyTorch's Muon to matrices and AdamW to vectors, which Muon does not support.

    Muon orthogonalizes in bfloat16.
    """

    def __init__(self, optim, params):
        self.matrix_optimizer = optim.Muon(
            [param for param in params if param.ndim == 2], adjust_lr_fn="match_rms_adamw"
        )
        self.vector_optimizer = optim.AdamW([param for param in params if param.ndim == 1], fused=True)

    def step(self):
        self.matrix_optimizer.step()
        self.vector_optimizer.step()


OPTIMIZERS = {
    "sgd": OptimizerSpec(lambda optimizers: optimizers.sgd, lambda optim, params: optim.SGD(params, 0.01, fused=True)),
    "sgd, Nesterov": OptimizerSpec(
        lambda optimizers: partial(optimizers.sgd, momentum=0.9, nesterov=True),
        lambda optim, params: optim.SGD(params, 0.01, 0.9, nesterov=True, fused=True),
    ),
    "adagrad": OptimizerSpec(
        lambda optimizers: optimizers.adagrad, lambda optim, params: optim.Adagrad(params, fused=True)
    ),
    "rmsprop": OptimizerSpec(
        lambda optimizers: optimizers.rmsprop, lambda optim, params: optim.RMSprop(params, 0.001, 0.9, foreach=True)
    ),
    "adadelta": OptimizerSpec(
        lambda optimizers: optimizers.adadelta, lambda optim, params: optim.Adadelta(params, rho=0.95, foreach=True)
    ),
    "adam": OptimizerSpec(lambda optimizers: optimizers.adam, lambda optim, params: optim.Adam(params, fused=True)),
    "adamw": OptimizerSpec(lambda optimizers: optimizers.adamw, lambda optim, params: optim.AdamW(params, fused=True)),
    "muon, bfloat16": OptimizerSpec(lambda optimizers: optimizers.muon, TorchMuon),
}


def make_nnlib_epoch(config, arrays, build_graph, **function_options):
    """Return a workload that runs one epoch over `arrays`.

    `build_graph` takes one symbolic variable per array, and returns the outputs and the updates.
    """
    import pytensor.tensor as T

    import nnlib

    inputs = [T.tensor(dtype=array.dtype.name, shape=[None] * array.ndim) for array in arrays]
    step = nnlib.function(inputs, *build_graph(*inputs), **function_options)
    return partial(step.epoch, *arrays, batch_size=config.batch_shape[0], shuffle=True)


def build_sgd_graph(params, output):
    """Return the outputs and updates of an SGD step. A non-scalar `output` is also used as the output gradient."""
    import pytensor.tensor as T

    import nnlib

    grads = T.grad(None, params, known_grads={output: output}) if output.ndim else T.grad(output, params)
    return [] if output.ndim else output, nnlib.optimizers.sgd(params, grads, LEARNING_RATE)


def make_torch_epoch(torch, config, arrays, params, forward, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(params, LEARNING_RATE, fused=True)
    tensors = [torch.from_numpy(array) for array in arrays]

    def run_epoch():
        for indices in torch.randperm(len(arrays[0])).split(config.batch_shape[0]):
            for param in params:
                param.grad = None
            output = forward(*(tensor.index_select(0, indices) for tensor in tensors))
            output.backward(output.detach() if output.ndim else None)
            optimizer.step()

    return run_epoch


def set_up_nnlib_layer(name, config):
    import nnlib

    layer = LAYERS[name].build_nnlib_layer(nnlib.layers, config.feature_count)
    offset = nnlib.shared(np.zeros(config.feature_count, "float32"))
    arrays = [config.generate_inputs()]
    return make_nnlib_epoch(config, arrays, lambda x: build_sgd_graph([offset, *layer.params], layer(x + offset)))


def set_up_torch_layer(name, config, thread_count):
    torch = configure_torch(thread_count)
    spec = LAYERS[name]
    module = spec.build_torch_module(torch.nn, config.feature_count).to(memory_format=torch.channels_last)
    offset = torch.zeros(config.feature_count, requires_grad=True)
    arrays = [config.generate_inputs()]
    params = [offset, *module.parameters()]
    return make_torch_epoch(torch, config, arrays, params, lambda x: spec.apply_torch_module(module, x + offset))


def set_up_nnlib_embedding(name, config):
    import nnlib

    layer = nnlib.layers.Embedding(VOCABULARY_SIZE, config.feature_count)
    arrays = [config.generate_ids(VOCABULARY_SIZE)]
    return make_nnlib_epoch(config, arrays, lambda x: build_sgd_graph(layer.params, layer(x)))


def set_up_torch_embedding(name, config, thread_count):
    """Return an embedding workload that coalesces the gradients of duplicate ids, as nnlib does.

    Without coalescing, small updates are lost to floating-point rounding.
    """
    torch = configure_torch(thread_count)
    module = torch.nn.Embedding(VOCABULARY_SIZE, config.feature_count, sparse=True)
    params = [module.weight]
    module.weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad.coalesce()))
    arrays = [config.generate_ids(VOCABULARY_SIZE)]
    return make_torch_epoch(torch, config, arrays, params, module, torch.optim.SGD(params, LEARNING_RATE))


def generate_cost_data(name, config):
    arrays = [config.generate_inputs()]
    if generate_targets := COSTS[name].generate_targets:
        arrays.append(generate_targets(config))
    return arrays


def set_up_nnlib_cost(name, config):
    import nnlib

    compute_cost = COSTS[name].get_nnlib_cost(nnlib.costs)
    offset = nnlib.shared(np.zeros(config.feature_count, "float32"))
    arrays = generate_cost_data(name, config)
    return make_nnlib_epoch(config, arrays, lambda x, *y: build_sgd_graph([offset], compute_cost(x + offset, *y)))


def set_up_torch_cost(name, config, thread_count):
    torch = configure_torch(thread_count)
    compute_cost = COSTS[name].get_torch_cost(torch.nn.functional)
    offset = torch.zeros(config.feature_count, requires_grad=True)
    arrays = generate_cost_data(name, config)
    return make_torch_epoch(torch, config, arrays, [offset], lambda x, *y: compute_cost(x + offset, *y))


def prepare_mlp(optimizer_name, config):
    """Return the `MLPConfig` that `config` describes, and its data."""
    batch_size, *layer_sizes = config.batch_shape
    mlp_config = feedforward.MLPConfig(tuple(layer_sizes), optimizer_name, batch_size, config.row_count)
    X, Y = mlp_config.load_data()
    return mlp_config, [X, Y.astype("int64")]


def set_up_nnlib_optimizer(name, config):
    import pytensor.tensor as T

    import nnlib

    mlp_config, arrays = prepare_mlp(name, config)
    optimizer = OPTIMIZERS[name].get_nnlib_optimizer(nnlib.optimizers)
    model = feedforward.build_nnlib_model(mlp_config)

    def build_graph(x, y):
        cost = model.cost(x, y)
        return cost, optimizer(model.params, T.grad(cost, model.params))

    return make_nnlib_epoch(config, arrays, build_graph, precision="bfloat16" if "bfloat16" in name else None)


def set_up_torch_optimizer(name, config, thread_count):
    import torch

    mlp_config, arrays = prepare_mlp(name, config)
    model = feedforward.build_torch_model(mlp_config, thread_count)
    compute_cost = torch.nn.functional.cross_entropy
    params = list(model.parameters())
    optimizer = OPTIMIZERS[name].build_torch_optimizer(torch.optim, params)
    return make_torch_epoch(torch, config, arrays, params, lambda x, y: compute_cost(model(x), y), optimizer)


def make_cases(name, configs, nnlib_factory, torch_factory):
    for config in configs:
        variants = {"nnlib": partial(nnlib_factory, name, config), **make_torch_variants(torch_factory, name, config)}
        case_name = f"Feature: {name}, {' x '.join(map(str, config.batch_shape))}: step"
        yield BenchmarkCase(case_name, variants, 5, config.step_count, worker_group="components")


def make_all_cases():
    for name, spec in LAYERS.items():
        yield from make_cases(name, spec.input_configs, set_up_nnlib_layer, set_up_torch_layer)
    yield from make_cases("Embedding", SEQUENCE_INPUTS, set_up_nnlib_embedding, set_up_torch_embedding)
    for name in COSTS:
        yield from make_cases(name, LOGIT_INPUTS, set_up_nnlib_cost, set_up_torch_cost)
    for name in OPTIMIZERS:
        configs = MLP_INPUTS
        if "muon" in name:
            configs = [config._replace(step_count=config.step_count // 6) for config in configs]
        yield from make_cases(name, configs, set_up_nnlib_optimizer, set_up_torch_optimizer)


CASES = list(make_all_cases())
