"""The baselines against their equations, written out in numpy, where their authors' code differs from their papers."""

import numpy as np
import pytest
import torch
from conftest import make_sensor_readings
from scipy.special import expit, rel_entr, softmax
from scipy.stats import zscore
from sklearn.metrics import roc_auc_score

import ad_companion as adc
from ad_companion.detectors.baselines.anomaly_transformer import compute_last_step_log_weight
from ad_companion.detectors.baselines.gdn import GraphForecaster
from ad_companion.detectors.baselines.timesnet import Inception, TimesNetwork
from ad_companion.detectors.baselines.tranad import TwoPhaseTransformer, compute_summed_positional_encoding
from ad_companion.detectors.neural.layers import StepEmbedding
from ad_companion.detectors.neural.training import get_weights, use_seed

READINGS = make_sensor_readings(400, columns=3)
TRAIN = READINGS[:300]
TEST = READINGS[300:]


@pytest.fixture(autouse=True)
def seeded_generator():
    with use_seed(0):
        yield


def fit_detector(name, train=TRAIN, **parameters):
    return adc.make_detector(name, "smoke", device="cpu", **parameters).fit(train)


def get_last_window(detector):
    return torch.tensor(detector.standardizer_.transform(TEST[-detector.window :]), dtype=torch.float32)[None]


def record_inputs(module):
    """Return a list that receives the first argument of each call of `module`."""
    inputs = []
    module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach()))
    return inputs


def assert_dropout(actual, original, rate):
    is_kept = actual != 0
    assert 1 - is_kept[original != 0].float().mean() == pytest.approx(rate, abs=0.02)
    torch.testing.assert_close(actual[is_kept], original[is_kept] / (1 - rate))


# The Anomaly Transformer


def compute_numpy_discrepancy(queries, keys, prior_std):
    """Return one layer's symmetric KL divergence for one window, averaged over the heads."""
    series = softmax(queries @ keys.mT / np.sqrt(keys.shape[2]), axis=2)
    steps = np.arange(series.shape[1])
    prior = softmax(-((steps[:, None] - steps) ** 2) / (2 * prior_std[..., None] ** 2), axis=2)
    return (rel_entr(prior + 1e-4, series + 1e-4) + rel_entr(series + 1e-4, prior + 1e-4)).sum(2).mean(0)


@pytest.mark.parametrize(
    ("parameters", "temperature"), [({}, 50), ({"temperature": 0.5}, 0.5), ({"criterion": "reconstruction"}, None)]
)
def test_anomaly_transformer_score_weights_the_error_by_the_summed_discrepancy(parameters, temperature):
    detector = fit_detector("anomaly_transformer", layers=2, **parameters)
    network = detector._network
    window = get_last_window(detector)
    layer_inputs = [record_inputs(layer) for layer in network.layers]
    with torch.no_grad():
        squared_error = (window - network(window)[0])[0, -1].square().mean().item()
        discrepancy = 0
        for layer, (states,) in zip(network.layers, layer_inputs, strict=True):
            queries, keys, _, prior_std = (tensor[0].double().numpy() for tensor in layer.project(states))
            discrepancy += compute_numpy_discrepancy(queries, keys, prior_std)
    weight = softmax(-temperature * discrepancy)[-1] if temperature else 1
    np.testing.assert_allclose(detector.score(TEST).iloc[-1], weight * squared_error, rtol=2e-3)


def test_a_softmax_weight_below_the_range_of_float32_stays_positive():
    discrepancy = torch.tensor([[1.0, 1.0], [1.0, 5.0], [1.0, 40.0]])
    np.testing.assert_allclose(compute_last_step_log_weight(discrepancy, 50)[:, 0], [np.log(0.5), -200, -600], 1e-6)


def test_reconstruction_criterion_detects_spikes_a_starting_pump_and_a_long_fault():
    detector = fit_detector("anomaly_transformer", TRAIN.assign(pump=0.0), criterion="reconstruction", epochs=8)
    normal = TEST.assign(pump=0.0)
    spike_rows = [20, 40, 60, 80]
    spiked = normal.copy()
    spiked.iloc[spike_rows, 1] += 30 * TRAIN["s1"].std()
    assert detector.detect(spiked)["alarm"].iloc[spike_rows].all()

    is_faulty = np.arange(len(TEST)) >= 70
    assert detector.detect(normal.assign(pump=1.0 * is_faulty))["alarm"].iloc[70]
    noise = np.random.default_rng(0).normal(0, 6 * TRAIN["s1"].std(), len(TEST))
    scores = detector.score(normal.assign(s1=normal["s1"] + noise * is_faulty))
    assert roc_auc_score(is_faulty[detector.warmup_ :], scores.dropna()) > 0.85


# GDN


def compute_numpy_gdn(weights, windows, neighbor_count, variant):
    """Return the forecasts in training mode, with the messages of one sensor at a time."""
    embeddings = weights["embeddings"]
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    features = windows.mT @ weights["encoder.weight"].T
    messages = np.empty_like(features)
    for window_index, sensor in np.ndindex(features.shape[:2]):
        sources = np.argsort(-unit_vectors @ unit_vectors[sensor])[: neighbor_count + 1]
        nodes = np.hstack([embeddings, features[window_index]])
        logits = np.array([weights["attention.weight"].ravel() @ np.r_[nodes[sensor], nodes[j]] for j in sources])
        messages[window_index, sensor] = softmax(np.maximum(logits, 0.2 * logits)) @ features[window_index, sources]
    if variant == "paper":
        hidden = embeddings * np.maximum(messages, 0)
    else:
        products = embeddings * np.maximum(zscore(messages, axis=(0, 1)), 0)
        hidden = np.maximum(zscore(products, axis=(0, 1)), 0)
    return hidden @ weights["output.weight"][0] + weights["output.bias"]


@pytest.mark.parametrize("variant", ["official", "paper"])
def test_gdn_forecast_equals_its_equations(variant):
    network = GraphForecaster(5, window_length=6, hidden_size=4, neighbor_count=2, variant=variant, dropout=0)
    torch.nn.init.uniform_(network.embeddings, 0.5, 2).data[:, 0] *= -1  # so that BN's epsilon is negligible
    windows = torch.randn(3, 6, 5)
    expected = compute_numpy_gdn(get_weights(network), windows.numpy(), 2, variant)
    np.testing.assert_allclose(network(windows).detach(), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["gdn", "grn"])
def test_gdn_and_grn_drop_a_fifth_of_the_normalized_products(name):
    network = adc.make_detector(name, "smoke")._build_network(8)
    normalized = record_inputs(network.product_activation)
    dropped = record_inputs(network.output)
    network(torch.randn(128, 12, 8))
    assert normalized[0].mean((0, 1)).abs().max() < 1e-4
    assert_dropout(dropped[0], normalized[0].relu(), 0.2)


def test_gdn_trains_on_a_last_batch_of_one_reading_and_scores_independently_of_the_batch():
    detector = fit_detector("gdn", TRAIN["s0"], epoch_windows=33, batch_size=32)
    in_batch = detector.score(TEST["s0"]).iloc[-1]
    alone = detector.score(TEST["s0"][-1:], history=TEST["s0"][-1 - detector.history_ : -1]).iloc[0]
    assert np.isfinite(in_batch)
    assert alone == pytest.approx(in_batch, rel=1e-4, abs=1e-5)


# TranAD


def compute_numpy_tranad(weights, window):
    """Return both phases' reconstructions of one window, by layers with no normalization and no activation."""

    def apply_linear(name, rows):
        return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def add_attention(name, rows, memory):
        matrices = np.split(weights[f"{name}.in_proj_weight"], 3)
        biases = np.split(weights[f"{name}.in_proj_bias"], 3)
        queries, keys, values = (
            (source @ matrix.T + bias).reshape(len(source), -1, 2).swapaxes(0, 1)
            for source, matrix, bias in zip([rows, memory, memory], matrices, biases, strict=True)
        )
        attended = softmax(queries @ keys.mT / np.sqrt(2), axis=2) @ values
        return rows + apply_linear(f"{name}.out_proj", attended.swapaxes(0, 1).reshape(rows.shape))

    def add_feed_forward(name, rows):
        return rows + apply_linear(f"{name}.linear2", apply_linear(f"{name}.linear1", rows))

    step_count, variable_count = window.shape
    angles = np.outer(np.arange(step_count), np.logspace(0, -4, 2 * variable_count, endpoint=False))
    focus_scores = np.zeros_like(window)
    reconstructions = []
    for decoder in ["decoders.0", "decoders.1"]:
        tokens = np.hstack([window, focus_scores]) * np.sqrt(variable_count) + np.sin(angles) + np.cos(angles)
        memory = add_feed_forward("encoder", add_attention("encoder.self_attn", tokens, tokens))
        state = np.tile(window[-1:], 2)
        state = add_attention(f"{decoder}.self_attn", state, state)
        state = add_feed_forward(decoder, add_attention(f"{decoder}.multihead_attn", state, memory))
        reconstructions.append(expit(apply_linear("output", state))[0])
        focus_scores = (reconstructions[0] - window) ** 2
    return reconstructions


def test_tranad_score_is_the_second_phase_error_of_the_official_layers():
    detector = fit_detector("tranad")
    window = detector.range_scaler_.transform(get_last_window(detector))[0].double().numpy()
    _, second_reconstruction = compute_numpy_tranad(detector.weights_, window)
    expected = np.mean((window[-1] - second_reconstruction) ** 2)
    np.testing.assert_allclose(detector.score(TEST).iloc[-1], expected, rtol=1e-3)


def test_tranad_applies_dropout_after_the_positional_encoding():
    network = TwoPhaseTransformer(4, hidden_size=16)
    encoder_inputs = record_inputs(network.encoder)
    network(torch.zeros(128, 10, 4))
    encoding = compute_summed_positional_encoding(encoder_inputs[0])
    assert encoding[1, 2] == pytest.approx(np.sin(0.1) + np.cos(0.1))  # 10,000 to the power -2/8 is 0.1
    assert_dropout(encoder_inputs[0], encoding.expand(128, -1, -1), 0.1)


@pytest.mark.parametrize("name", ["tranad", "usad"])
def test_tranad_and_usad_train_without_weight_decay(name):
    assert adc.make_detector(name)._get_training_config().weight_decay == 0


# TimesNet


def test_timesnet_drops_a_tenth_of_the_embedding():
    network = TimesNetwork(3, hidden_size=16, period_count=2, layer_count=1)
    embedding, block, _ = network.layers
    normalized = record_inputs(embedding)
    dropped = record_inputs(block)
    network(torch.randn(64, 12, 3))
    assert_dropout(dropped[0], embedding(normalized[0]).detach(), 0.1)


def test_convolutions_start_with_a_variance_of_two_over_their_fan():
    assert StepEmbedding(50, 64).convolution.weight.var().item() == pytest.approx(2 / 150, rel=0.1)
    for branch, fan in zip(Inception(64).branches, [64, 9 * 64, 25 * 64], strict=True):
        assert branch.weight.var().item() == pytest.approx(2 / fan, rel=0.1)
        assert not branch.bias.any()


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("gdn", "variant"), ("grn", "variant"), ("tranad", "variant"), ("anomaly_transformer", "criterion")],
)
def test_an_unknown_variant_is_rejected(name, parameter):
    with pytest.raises(ValueError, match=parameter):
        fit_detector(name, **{parameter: "oficial"})
