"""The CPU kernels of SADS and the deep baselines, against scikit-learn, shap and torch's own layers."""

import copy

import numpy as np
import pytest
import shap
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import nn

from ad_companion.data.features.forest import compute_impurity_importances, compute_shap_values, grow_forest
from ad_companion.detectors.baselines.anomaly_transformer import compute_anomaly_attention
from ad_companion.detectors.baselines.association_kernel import compute_fused_anomaly_attention
from ad_companion.detectors.baselines.tranad import NarrowAttention, compute_narrow_attention
from ad_companion.detectors.baselines.tranad_kernel import FusedNarrowAttention
from ad_companion.detectors.kernels.threads import map_in_threads
from ad_companion.detectors.neural.layers import compute_masked_mse
from ad_companion.detectors.neural.training import update_parameters, use_seed
from ad_companion.detectors.sads_fads.network import AttentionLSTM


@pytest.fixture(autouse=True)
def seeded_generator():
    with use_seed(0):
        yield


def append_gradients(outputs, inputs):
    """Return `outputs`, and then the gradient of a fixed nonlinear function of them by each of `inputs`."""
    return [*outputs, *torch.autograd.grad(sum((output + 1).sin().sum() for output in outputs), list(inputs))]


def assert_all_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        tolerance = 1e-4 * expected_tensor.abs().max().item() + 1e-5
        torch.testing.assert_close(actual_tensor, expected_tensor, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("max_depth", "min_leaf_rows"), [(1, 1), (3, 40), (10, 25)])
def test_forest_matches_scikit_learn_and_shap(max_depth, min_leaf_rows):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 12))
    features[:, 1] = features[:, 1].round()  # tied values
    features[:, 2] = 7
    target = (features > -1.3).cumprod(axis=1).sum(axis=1) / 4 + rng.normal(size=3000) / 10  # long paths
    forest = grow_forest(features, target, 3, 2500, max_depth, min_leaf_rows, seed=1)
    reference = RandomForestRegressor(
        3, max_samples=2500, max_depth=max_depth, min_samples_leaf=min_leaf_rows, random_state=1
    ).fit(features, target)
    np.testing.assert_allclose(compute_impurity_importances(forest, 12), reference.feature_importances_, atol=1e-9)
    expected = shap.TreeExplainer(reference).shap_values(features[:50])
    np.testing.assert_allclose(compute_shap_values(forest, features[:50]), expected, atol=1e-9)


@pytest.mark.parametrize("row_count", [1, 50])
def test_forest_of_a_constant_target_has_no_importance(row_count):
    features = np.random.default_rng(0).normal(size=(row_count, 2))
    forest = grow_forest(features, np.full(row_count, 0.1), 2, row_count, 4, 1, seed=0)
    assert not compute_impurity_importances(forest, 2).any()
    assert not compute_shap_values(forest, features).any()


def test_identical_features_share_their_importance():
    column = np.random.default_rng(0).normal(size=200)
    forest = grow_forest(np.column_stack([column, column]), column, 100, 200, 3, 3, seed=0)
    np.testing.assert_allclose(compute_impurity_importances(forest, 2), 0.5, atol=0.15)


@pytest.mark.parametrize(
    ("shape", "hidden_size", "scale"), [((64, 12, 6), 64, 1), ((1, 1, 1), 16, 1), ((37, 5, 3), 32, 1e4)]
)
def test_lstm_kernel_matches_torch_layers(shape, hidden_size, scale):
    network = AttentionLSTM(shape[2], hidden_size)
    windows = torch.randn(shape)
    windows[::5, -1] *= scale  # saturates the gates
    parameters = [*network.lstm.parameters(), *network.alignment.parameters()]
    context = network.compute_context(windows)
    assert context.grad_fn.name() == "FusedContextBackward"
    with torch.no_grad():
        assert torch.equal(network.compute_context(windows), context)
    network.fused = False
    expected = append_gradients([network.compute_context(windows)], parameters)
    assert_all_close(append_gradients([context], parameters), expected)


def test_lstm_gradients_do_not_depend_on_the_thread_count():
    network = AttentionLSTM(3, 16).eval()
    windows = torch.randn(100, 6, 3)

    def compute_gradients(_):
        return append_gradients([network(windows)], network.parameters())

    serial, parallel = (map_in_threads(compute_gradients, 1, thread_limit) for thread_limit in (1, 3))
    torch.testing.assert_close(serial, parallel, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "torch"])
@pytest.mark.parametrize(("batch_size", "head_count", "query_count", "key_count"), [(1, 1, 1, 1), (5, 7, 3, 10)])
def test_narrow_attention_matches_multihead_attention(batch_size, head_count, query_count, key_count, dtype):
    attention = NarrowAttention(2 * head_count, head_count, batch_first=True, dtype=dtype)
    nn.init.normal_(attention.in_proj_bias)
    query = torch.randn(batch_size, query_count, 2 * head_count, dtype=dtype, requires_grad=True)
    key = torch.randn(batch_size, key_count, 2 * head_count, dtype=dtype, requires_grad=True)
    inputs = [query, key, *attention.parameters()]
    expected = append_gradients(nn.MultiheadAttention.forward(attention, query, key, key)[:1], inputs)
    assert_all_close(append_gradients(attention(query, key)[:1], inputs), expected)


def test_narrow_attention_applies_one_dropout_mask_in_both_passes():
    inputs = [torch.randn(6, 2, 5, 20, requires_grad=True) for _ in range(3)]
    queries, keys, values = inputs

    def attend(values):
        with use_seed(1):
            return FusedNarrowAttention.apply(queries, keys, values, 0.25)

    one_hot_values = torch.eye(6)[..., None, None, None].expand(6, *values.shape)
    dropped_weights = torch.stack([attend(one_hot)[:, :1] for one_hot in one_hot_values], 1)
    mask = (dropped_weights > 0) / 0.75  # (queries, keys, 1, heads, batch)
    assert mask.mean() == pytest.approx(1, abs=0.04)
    expected = sum(
        mask[:, index] * compute_narrow_attention(queries, keys, values * one_hot, 0.0)
        for index, one_hot in enumerate(one_hot_values)
    )
    assert_all_close(append_gradients([attend(values)], inputs), append_gradients([expected], inputs))


@pytest.mark.parametrize(("step_count", "head_size"), [(16, 1), (21, 2), (72, 8)])
def test_association_kernel_matches_torch_operations(step_count, head_size):
    inputs = [*2 * torch.randn(3, 2, 3, step_count, head_size), 0.1 + 1.9 * torch.rand(2, 3, step_count)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    expected = append_gradients(compute_anomaly_attention(*inputs), inputs)
    assert_all_close(append_gradients(compute_fused_anomaly_attention(*inputs), inputs), expected)


@pytest.mark.parametrize("clip_norm", [None, 0.1, 100.0])
@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW])
def test_parameter_update_matches_torch_clipping_and_step(optimizer_class, clip_norm):
    network = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    reference = copy.deepcopy(network)
    options = {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.1}
    optimizer = optimizer_class(network.parameters(), fused=True, **options)
    reference_optimizer = optimizer_class(reference.parameters(), **options)
    for layer_index in [0, 0, 1, 0, 1, 1]:  # the other layer has no gradient
        inputs = torch.randn(4, 3)
        network[layer_index](inputs).square().sum().backward()
        update_parameters(optimizer, clip_norm)
        reference[layer_index](inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), clip_norm or np.inf)
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_masked_loss_skips_missing_targets_but_not_diverged_estimates():
    target = torch.tensor([1.0, torch.nan, 3.0])
    estimate = torch.tensor([0.0, 5.0, 1.0], requires_grad=True)
    loss = compute_masked_mse(target, estimate)
    assert loss == (1 + 4) / 2
    assert torch.autograd.grad(loss, estimate)[0].tolist() == [-1, 0, -2]
    assert compute_masked_mse(target, torch.full((3,), torch.nan)).isnan()
