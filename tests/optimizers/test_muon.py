from functools import partial

import numpy as np
import pytensor.tensor as T
import pytest
from support import build_mlp, compile_training_step, draw_normal, make_blobs

import nnlib
from nnlib.optimizers import adam, adamw, by_group, muon, sgd


def run_steps(rule, initial, targets, select_rows=lambda w: w):
    w, target = nnlib.shared(initial), T.tensor(dtype=initial.dtype.name, shape=targets.shape[1:])
    step = nnlib.function([target], updates=rule([w], [T.grad(((select_rows(w) - target) ** 2).sum() / 2, w)], 0.05))
    for target_value in targets:
        step(target_value)
    return w.get_value()


@pytest.mark.parametrize("shape", [(6, 4), (3, 7), (5, 2, 2, 2)], ids=str)
def test_muon_matches_torch(torch, shape):
    initial = draw_normal(*shape)
    targets = draw_normal(5, *shape, seed=1)
    w = torch.nn.Parameter(torch.tensor(initial).flatten(1))
    optimizer = torch.optim.Muon([w], lr=0.05, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    for target in targets:
        w.grad = w.detach() - torch.tensor(target).flatten(1)
        optimizer.step()
    actual_change = run_steps(muon, initial, targets) - initial
    # `atol` is large because PyTorch orthogonalizes in bfloat16.
    np.testing.assert_allclose(actual_change, w.detach().reshape(shape).numpy() - initial, atol=2e-3)


@pytest.mark.parametrize(("shape", "select_rows"), [((4,), lambda w: w), ((4, 3), lambda w: w[[0, 2, 2, 1]])])
def test_muon_uses_adamw_for_vectors_and_embeddings(shape, select_rows):
    results = (
        run_steps(rule, draw_normal(*shape), draw_normal(3, *shape, seed=1), select_rows) for rule in (muon, adamw)
    )
    np.testing.assert_allclose(*results, atol=1e-6)


def test_each_parameter_group_uses_its_own_rule():
    changes = []
    for grouped in (False, True):
        nnlib.seed(0)
        model = build_mlp()
        groups = {model[0]: partial(sgd, learning_rate=0.1), (model[0].b,): adam} if grouped else {}
        initial_values = [param.get_value() for param in model.params]
        compile_training_step(model, by_group(partial(sgd, learning_rate=1), groups))(*make_blobs())
        changes.append([param.get_value() - old for param, old in zip(model.params, initial_values, strict=True)])
    (W, b, *other_changes), grouped = changes
    for actual, expected in zip(grouped, [W / 10, np.sign(b) / 1000, *other_changes], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_group_from_another_model_raises():
    with pytest.raises(ValueError, match="none of the params"):
        compile_training_step(build_mlp(), by_group(sgd, {build_mlp(): adam}))
