from functools import partial

import numpy as np
import pytensor.tensor as T
import pytest
from oracle import load_torch_state
from support import draw_normal, flatten_weights

import nnlib
from nnlib import layers
from nnlib.layers import BatchNorm, Conv2D, Dense, Embedding, Flatten, Layer, MaxPool2D, Sequential


def test_an_imported_convolutional_network_matches_torch(torch):
    nn, X = torch.nn, draw_normal(2, 8, 6, 3)
    convolutions = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), *[nn.ReLU()] * 8, nn.MaxPool2d(2)]
    torch_module = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(24, 5, bias=False), nn.Linear(5, 2))
    torch_module(torch.tensor(X).movedim(3, 1))
    nnlib_model = Sequential(
        Conv2D(3, 4, 3), BatchNorm(4), "relu", MaxPool2D(), Flatten(channels_first=True), Dense(24, 5), Dense(5, 2)
    )
    expected = torch_module.eval()(torch.tensor(X).movedim(3, 1)).detach()
    np.testing.assert_allclose(
        nnlib.predict(load_torch_state(nnlib_model, torch_module.state_dict()), X), expected, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_attributes_are_matched_by_name(torch, kind):
    class Tagger(Layer):
        def __init__(self):
            self.stack, self.table = getattr(layers, kind)(3, 4, 2, bidirectional=True), Embedding(9, 3)

        def apply(self, x, mask=None):
            return self.stack(self.table(x))

    stack = getattr(torch.nn, kind)(3, 4, 2, bidirectional=True, batch_first=True)
    torch_module, ids = torch.nn.ModuleDict({"table": torch.nn.Embedding(9, 3), "stack": stack}), [[1, 8, 2], [0, 3, 3]]
    expected = stack(torch_module["table"](torch.tensor(ids)))[0].detach()
    np.testing.assert_allclose(
        nnlib.predict(load_torch_state(Tagger(), torch_module.state_dict()), ids), expected, atol=1e-5
    )


def test_a_dict_selects_modules_from_a_bfloat16_file(torch):
    torch_module, layer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)).bfloat16(), Dense(2, 3)
    load_torch_state({"1": layer}, torch_module.state_dict())
    np.testing.assert_array_equal(layer.W.get_value(), torch_module[1].weight.float().detach().T)


def test_non_affine_batch_norm_loads_as_ones_and_zeros(torch):
    torch_module, X = torch.nn.BatchNorm1d(3, affine=False), torch.tensor(draw_normal(5, 3))
    torch_module(3 * X + 1)
    nnlib_model = load_torch_state(BatchNorm(3, gain=[2, 2, 2], b=[1, 1, 1]), torch_module.state_dict())
    np.testing.assert_allclose(nnlib.predict(nnlib_model, X), torch_module.eval()(X), atol=1e-5)


def test_an_imported_decoder_matches_torch(torch):
    nn, X = torch.nn, draw_normal(2, 3)
    torch_module = nn.ModuleDict(
        {"module": nn.Sequential(nn.Linear(3, 24), nn.Unflatten(1, (4, 3, 2)), nn.ConvTranspose2d(4, 2, 2))}
    )
    nnlib_model = Sequential(
        Dense(3, 24), layers.Reshape(3, 2, 4, channels_first=True), layers.ConvTranspose2D(4, 2, 2)
    )
    load_torch_state({"module": nnlib_model}, torch_module.state_dict())
    np.testing.assert_allclose(
        nnlib.predict(nnlib_model, X), torch_module["module"](torch.tensor(X)).movedim(1, 3).detach(), atol=1e-6
    )


@pytest.mark.parametrize("flatten", [Flatten(), lambda x: x.flatten(2)], ids=["unstated", "by other means"])
def test_flattening_in_an_unknown_order_raises(torch, flatten):
    torch_module = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.Flatten(), torch.nn.Linear(8, 1))
    with pytest.raises(ValueError, match="channels_first=True"):
        load_torch_state(Sequential(Conv2D(1, 2, 1), flatten, Dense(8, 1)), torch_module.state_dict())


@pytest.mark.parametrize(
    ("other_layers", "message"),
    [
        (lambda: [], "no weight for"),
        (lambda: [Dense(3, 5)], r"shape \(3, 5\), but '1' gives \(3, 4\)"),
        (lambda: [Dense(3, 4, b=None)], "has a bias"),
        (lambda: [Dense(3, 4), Dense(4, 4)], "matches the layer 'layers.2'"),
        (lambda: [layers.GRU(3, 4)], "needs '1.weight_ih_l0'"),
    ],
)
def test_a_mismatch_raises_and_changes_nothing(torch, other_layers, message):
    nnlib_model = Sequential(Dense(2, 3), *other_layers())
    initial_weights = flatten_weights(nnlib_model)
    with pytest.raises(ValueError, match=message):
        load_torch_state(nnlib_model, torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 4)).state_dict())
    np.testing.assert_array_equal(flatten_weights(nnlib_model), initial_weights)


class TiedModel(Layer):
    def __init__(self, tie=T.transpose, **settings):
        self.encoder = Embedding(5, 3)
        self.decoder = Dense(3, 5, W=tie(self.encoder.W), **settings)

    def apply(self, x, mask=None):
        return self.decoder(self.encoder(x))


def make_language_module(torch, bias=True):
    return torch.nn.ModuleDict({"encoder": torch.nn.Embedding(5, 3), "decoder": torch.nn.Linear(3, 5, bias)})


@pytest.mark.parametrize("derive_tied_weight", [T.transpose, lambda W: 2 * W.T], ids=["transpose", "expression"])
def test_an_untied_file_does_not_load_into_a_tied_model(torch, derive_tied_weight):
    model = TiedModel(derive_tied_weight)
    initial_weights = model.encoder.W.get_value()
    with pytest.raises(ValueError, match=r"'decoder'.* differ"):
        load_torch_state(model, make_language_module(torch).state_dict())
    np.testing.assert_array_equal(model.encoder.W.get_value(), initial_weights)


@pytest.mark.parametrize("is_tied", [True, False])
def test_shared_tensors_from_save_model_are_restored(torch, tmp_path, is_tied):
    from safetensors.torch import save_model

    module = make_language_module(torch)
    module.decoder.weight = module.encoder.weight
    save_model(module, tmp_path / "model")
    model = nnlib.load_torch(tmp_path / "model", TiedModel(T.transpose if is_tied else lambda _: np.zeros((3, 5))))
    expected = module.decoder(module.encoder(torch.tensor([[1, 4]]))).detach()
    np.testing.assert_allclose(nnlib.predict(model, [[1, 4]]), expected, atol=1e-5)


def test_a_module_that_is_used_twice_is_loaded_once(torch, tmp_path):
    from safetensors.torch import save_model

    linear, dense = torch.nn.Linear(2, 2), Dense(2, 2)
    module = torch.nn.Sequential(linear, linear, torch.nn.Linear(2, 2))
    save_model(module, tmp_path / "model")
    model = nnlib.load_torch(tmp_path / "model", Sequential(dense, dense, Dense(2, 2)))
    np.testing.assert_array_equal(model[2].W.get_value(), module[2].weight.detach().T)


@pytest.mark.parametrize("bias", [True, False])
def test_a_file_may_omit_a_matrix_only_if_it_is_tied(torch, bias):
    state = make_language_module(torch, bias).state_dict()
    del state["decoder.weight"]
    settings = {} if bias else {"b": None}
    model = load_torch_state(TiedModel(**settings), state)
    np.testing.assert_array_equal(model.encoder.W.get_value(), state["encoder.weight"])
    with pytest.raises(ValueError, match="decoder"):
        load_torch_state(TiedModel(lambda _: np.zeros((3, 5)), **settings), state)


@pytest.mark.parametrize("names", [("attn.c_proj", "mlp.c_fc"), ("square", "wide"), ("c_proj",)])
def test_a_square_matrix_in_a_gpt2_file_requires_weight_layout(tmp_path, names):
    from safetensors.numpy import save_file

    tensors = {}
    for name, width in zip(names, [3, 6], strict=False):
        tensors |= {f"{name}.weight": draw_normal(3, width), f"{name}.bias": draw_normal(width)}
    save_file(tensors, tmp_path / "model")
    targets = {name: Dense(*tensors[f"{name}.weight"].shape) for name in names}
    with pytest.raises(ValueError, match="weight_layout='in_out'"):
        nnlib.load_torch(tmp_path / "model", targets)
    nnlib.load_torch(tmp_path / "model", targets, weight_layout="in_out")
    for name, layer in targets.items():
        np.testing.assert_array_equal(layer.W.get_value(), tensors[f"{name}.weight"])
    nnlib.load_torch(tmp_path / "model", targets, weight_layout="out_in")
    np.testing.assert_array_equal(targets[names[0]].W.get_value(), tensors[f"{names[0]}.weight"].T)


def test_linear_modules_with_gpt2_names_need_no_weight_layout(torch):
    module = torch.nn.ModuleDict({"c_fc": torch.nn.Linear(3, 6, bias=False), "c_proj": torch.nn.Linear(3, 3)})
    layer = load_torch_state({"c_proj": Dense(3, 3)}, module.state_dict())["c_proj"]
    np.testing.assert_array_equal(layer.W.get_value(), module.c_proj.weight.detach().T)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_float8_tensors_are_read(torch, dtype):
    state = torch.nn.Linear(2, 3).state_dict()
    state["weight"] = state["weight"].to(getattr(torch, dtype))
    np.testing.assert_array_equal(load_torch_state(Dense(2, 3), state).W.get_value(), state["weight"].float().T)


@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: [Conv2D(1, 4, 3), partial(T.flatten, ndim=2), Dense(16, 4), Dense(4, 2)],
        lambda: [Conv2D(1, 4, 3), lambda x: x.transpose(0, 2, 3, 1).flatten(2), Dense(16, 2)],
        lambda: [Flatten(channels_first=True), Dense(3, 16), lambda x: x.reshape((-1, 2, 2, 4)), Conv2D(4, 4, 1)],
        lambda: [Conv2D(1, 4, 3), Flatten()],
        lambda: [layers.Reshape(2, 2, 3), Conv2D(3, 4, 1)],
    ],
    ids=["a later width equals the channels", "wrong transpose", "decoder", "output", "input"],
)
def test_a_reshape_with_an_unspecified_channel_order_raises(make_layers):
    with pytest.raises(ValueError, match="channels_first=True"):
        load_torch_state(Sequential(*make_layers()), {})


def test_a_convolution_before_a_recurrent_layer_is_not_flattened(torch):
    convolution, lstm, linear = torch.nn.Conv1d(3, 4, 3), torch.nn.LSTM(4, 6, batch_first=True), torch.nn.Linear(6, 2)
    model = Sequential(layers.Conv1D(3, 4, 3), layers.LSTM(4, 6), layers.LastStep(), Dense(6, 2))
    load_torch_state(model, torch.nn.Sequential(convolution, lstm, linear).state_dict())
    np.testing.assert_array_equal(model[3].W.get_value(), linear.weight.detach().T)
    assert "apply" not in vars(model[3])


@pytest.mark.parametrize(
    ("make_layers", "reduce", "width"),
    [
        (lambda: [lambda x: x.transpose(0, 3, 1, 2).flatten(2)], lambda x: x.flatten(1), 16),
        (lambda: [MaxPool2D(), Flatten()], lambda x: x.amax((2, 3)), 4),
        (
            lambda: [lambda x: T.concatenate([x.mean((1, 2))] * 2, axis=1)],
            lambda x: x.mean((2, 3)).repeat(1, 2),
            8,
        ),
    ],
    ids=["transposed by hand", "one pixel", "pooled and concatenated"],
)
def test_features_in_the_same_order_need_no_channels_first(torch, make_layers, reduce, width):
    convolution, linear, X = torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(width, 2), draw_normal(2, 4, 4, 1)
    model = Sequential(Conv2D(1, 4, 3), *make_layers(), Dense(width, 2))
    load_torch_state(model, torch.nn.Sequential(convolution, linear).state_dict())
    expected = linear(reduce(convolution(torch.tensor(X).movedim(3, 1)))).detach()
    np.testing.assert_allclose(nnlib.predict(model, X), expected, atol=1e-5)


def test_a_module_that_is_reused_at_index_10_keeps_its_first_position(torch, tmp_path):
    from safetensors.torch import save_model

    shared_module = torch.nn.Linear(4, 4)
    modules = {2: shared_module, 4: torch.nn.Linear(4, 4), 10: shared_module}
    module = torch.nn.Sequential(*(modules.get(index, torch.nn.Identity()) for index in range(11)))
    save_model(module, tmp_path / "weights")
    layer = Dense(4, 4)

    model = nnlib.load_torch(tmp_path / "weights", Sequential(layer, Dense(4, 4), layer))

    np.testing.assert_allclose(nnlib.predict(model, np.eye(4)), module(torch.eye(4)).detach(), atol=1e-6)


def test_flattening_a_pooled_input_with_an_unspecified_channel_order_raises(torch, tmp_path):
    from safetensors.torch import save_model

    save_model(torch.nn.Sequential(torch.nn.Linear(27, 2)), tmp_path / "weights")
    model = Sequential(nnlib.layers.MaxPool2D(), nnlib.layers.Flatten(), Dense(27, 2))

    with pytest.raises(ValueError, match="channels_first"):
        nnlib.load_torch(tmp_path / "weights", model)
