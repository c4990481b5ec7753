"""DTS-MixNet, its baselines and its protocol, against equations, external libraries and published numbers."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import load_real_dataset, make_sensor_readings
from dtaidistance import dtw
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis

import ad_companion as adc
from ad_companion.core.arrays import find_runs
from ad_companion.data.datasets.loading import Case
from ad_companion.detectors.dtsmixnet.detector import ABLATIONS, DTSMixNet
from ad_companion.detectors.dtsmixnet.dtw_kernel import compute_dtw_on_cpu
from ad_companion.detectors.dtsmixnet.network import MixerPredictor
from ad_companion.detectors.dtsmixnet.plain import (
    PlainMixerPredictor,
    PlainMixNetwork,
    compute_affinities,
    compute_pairwise_dtw,
    select_temporal_edges,
)
from ad_companion.detectors.dtsmixnet.sensor_graphs import compute_dtw_by_diagonals
from ad_companion.detectors.dtsmixnet.time_graph import build_temporal_adjacency, compute_log_affinities
from ad_companion.detectors.neural.forecasting import whiten_residuals
from ad_companion.detectors.neural.training import use_seed
from ad_companion.evaluation.metrics import ranking_metrics
from ad_companion.studies.dtsmixnet.protocol import prepare_cases, split_validation_and_test
from ad_companion.studies.dtsmixnet.study import BASELINES, Study, make_variants, select_best_parameters
from ad_companion.studies.reporting.results import Run

READINGS = make_sensor_readings(700, columns=6)
TRAIN = READINGS[:500]
TEST = READINGS[500:]


def make_small_detector(**parameters):
    return adc.make_detector("dtsmixnet", "smoke", **{"neighbours": 3} | parameters)


def make_network_and_batch(sensor_count=7, **parameters):
    """Return an untrained network and three random windows, both seeded."""
    detector = DTSMixNet(**parameters)
    detector.fixed_graph_ = np.ones((sensor_count, sensor_count), np.float32)
    with use_seed(0):
        network = detector._build_network(sensor_count)
        batch = torch.randn(3, detector.window, sensor_count)
    return network, batch


def compute_reference_dtw(series, **options):
    """Return dtaidistance's squared distance between each pair of rows of `series`."""
    return np.array([[dtw.distance(left, right, **options) ** 2 for right in series] for left in series])


@given(st.integers(1, 35), st.integers(1, 12), st.integers(0, 13), st.integers(0, 100))
def test_dtw_implementations_match_dtaidistance(sensor_count, step_count, band, seed):
    windows = np.random.default_rng(seed).normal(size=(2, sensor_count, step_count)).astype(np.float32)
    expected = [compute_reference_dtw(series, window=band + 1) for series in windows.astype(float)]
    for compute_dtw in (compute_dtw_on_cpu, compute_dtw_by_diagonals):
        np.testing.assert_allclose(compute_dtw(torch.from_numpy(windows), band), expected, rtol=1e-4, atol=1e-6)
    if band >= step_count - 1:
        np.testing.assert_allclose(compute_pairwise_dtw(torch.from_numpy(windows)), expected, rtol=1e-4, atol=1e-6)


def assert_equal_outputs_and_gradients(module, plain_module, inputs, tolerance):
    """Load the weights of `module` into `plain_module`, and compare the two in relative norm."""
    plain_module.load_state_dict(module.state_dict())
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def compute_output_and_gradients(layer):
        output = layer(*inputs)
        return [output, *torch.autograd.grad((output + 1).sin().sum(), [*inputs, *layer.parameters()])]

    pairs = zip(compute_output_and_gradients(module), compute_output_and_gradients(plain_module), strict=True)
    for actual, expected in pairs:
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 1e-4)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-6)], ids=["kernel", "torch"]
)
@pytest.mark.parametrize(
    "parameters",
    [
        {"window": 10, "hidden": 16, "heads": 2, "neighbours": 2},
        {"window": 12, "hidden": 32, "layers": 3, "segment": 3, "alpha": 0.5, "beta": 9, "hops": 3, "dilation": 2},
        {"window": 4, "hidden": 4, "heads": 1, "neighbours": 9, "layers": 1, "segment": 4, "hops": 1},
    ],
    ids=["small", "deep", "more neighbors than steps"],
)
def test_network_matches_plain_network_in_outputs_and_gradients(parameters, dtype, tolerance):
    network, batch = make_network_and_batch(4, **parameters)
    network.sensor_graphs.blend_logit.data.fill_(0.7)  # at 0, exchanging the local and global graphs has no effect
    detector = DTSMixNet(**parameters)
    plain_network = PlainMixNetwork(
        sensor_count=4,
        step_count=detector.window,
        channel_count=detector.hidden,
        head_count=detector.heads,
        neighbor_count=detector.neighbours,
        layer_count=detector.layers,
        segment_length=detector.segment,
        alpha=detector.alpha,
        beta=detector.beta,
        hop_count=detector.hops,
        dilation=detector.dilation,
    )
    assert_equal_outputs_and_gradients(network.to(dtype), plain_network.to(dtype), [batch.to(dtype)], tolerance)


def test_plain_temporal_edges_match_a_case_worked_by_hand():
    # Steps 0, 1 and 4 select step 2, step 2 selects step 4, and step 3, whose factor is negative, selects step 0.
    affinities = compute_affinities(torch.tensor([1.0, 1, 1, -1, 1]), torch.tensor([-1.0, 1, 3, 0, 2]))
    edges = select_temporal_edges(affinities, neighbor_count=1).triu().nonzero().tolist()
    assert edges == [[0, 1], [0, 2], [0, 3], [1, 2], [2, 3], [2, 4], [3, 4]]


@pytest.mark.parametrize("parameters", [{"step_count": 12}, {"channel_count": 6}], ids=str)
def test_plain_network_names_an_invalid_size(parameters):
    ((name, value),) = parameters.items()
    with pytest.raises(ValueError, match=f"{name}={value}"):
        PlainMixNetwork(4, **parameters)


@pytest.mark.parametrize(
    ("batch_size", "sensor_count", "step_count", "segment_count", "channel_count", "hop_count", "dilation"),
    [(1, 1, 2, 2, 16, 1, 1), (9, 5, 10, 2, 16, 2, 2), (17, 16, 12, 1, 32, 3, 1), (2, 33, 30, 6, 48, 2, 3)],
)
def test_fused_mixer_matches_plain_outputs_and_gradients(
    batch_size, sensor_count, step_count, segment_count, channel_count, hop_count, dilation
):
    with use_seed(0):
        mixer = MixerPredictor(step_count, channel_count, hop_count, dilation, True)
        plain_mixer = PlainMixerPredictor(step_count, channel_count, hop_count, dilation)
        proxy = torch.randn(batch_size, sensor_count, step_count)
        graphs = torch.randn(batch_size, segment_count, sensor_count, sensor_count).softmax(3)
    assert mixer.fused
    assert_equal_outputs_and_gradients(mixer, plain_mixer, [proxy, graphs], 1e-3)


@pytest.mark.parametrize("parameters", [{}, *ABLATIONS.values()], ids=str)
def test_every_weight_receives_a_gradient(parameters):
    network, batch = make_network_and_batch(**parameters)
    network(batch).square().sum().backward()
    for name, weight in network.named_parameters():
        assert weight.grad is not None, name
        assert weight.grad.abs().max() > 1e-9, name


def test_training_changes_temporal_edges_and_blend_weight():
    def get_edges(network):
        learner = network.graph_learner
        return build_temporal_adjacency(compute_log_affinities(learner.row_factor, learner.column_factor), 3)

    detector = make_small_detector(epochs=10, learning_rate=0.02).fit(TRAIN)
    with use_seed(0):
        initial_network = detector._build_network(6)
    assert not torch.equal(get_edges(initial_network), get_edges(detector._network))
    assert detector.weights_["sensor_graphs.blend_logit"] != 0


@pytest.mark.parametrize("parameters", [*ABLATIONS.values(), {"band": 1}], ids=str)
def test_each_ablation_changes_forecast_with_equal_weights(parameters):
    full_network, batch = make_network_and_batch()
    ablated_network, _ = make_network_and_batch(**parameters)
    shapes = {name: weight.shape for name, weight in ablated_network.state_dict().items()}
    shared_weights = {
        name: weight for name, weight in full_network.state_dict().items() if shapes.get(name) == weight.shape
    }
    ablated_network.load_state_dict(shared_weights, strict=False)
    assert not torch.allclose(full_network(batch), ablated_network(batch), atol=1e-6)
    assert make_small_detector(**parameters).fit(TRAIN).score(TEST, history=TRAIN).notna().all()


def test_ablations_remove_the_components_of_table_6():
    network, batch = make_network_and_batch(across_time=False)
    lags = (torch.arange(30)[:, None] - torch.arange(30)).abs()
    assert torch.equal(network.graph_learner(batch)[0, 0] > 0, lags == 1)

    network, _ = make_network_and_batch(attention=False)
    edge_weights = network.graph_learner(batch)
    assert torch.allclose(edge_weights.amax(3), 1 / (edge_weights > 0).sum(3))

    network, _ = make_network_and_batch(temporal=False)
    proxy, _ = network.encode(batch)
    assert torch.equal(proxy, batch.mT)

    detector = make_small_detector(dynamic=False, neighbours=2).fit(TRAIN)
    _, graphs = detector._network.encode(torch.randn(2, 10, 6))
    assert (graphs == graphs[0, 0]).all()
    assert (graphs[0, 0] > 0).sum(1).tolist() == [3] * 6


@pytest.mark.parametrize("parameters", [{}, {"band": 2}, {"dynamic": False}], ids=str)
def test_forward_and_backward_stay_on_the_device(parameters):
    network, batch = make_network_and_batch(**parameters)
    forecast = network.to("meta")(batch.to("meta"))  # a copy to the CPU, or a CPU operand, would raise an error
    forecast.sum().backward()
    assert forecast.is_meta
    assert forecast.shape == (3, 7)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["dtsmixnet", *BASELINES.values()])
def test_gpu_scores_match_cpu_scores(name, tmp_path):
    gpu_detector = adc.make_detector(name, "smoke", device="cuda").fit(TRAIN)
    gpu_detector.save(tmp_path / "model")
    cpu_detector = adc.load_detector(tmp_path / "model").set_params(device="cpu")
    np.testing.assert_allclose(gpu_detector.score(TEST), cpu_detector.score(TEST), rtol=1e-2, atol=1e-3)


def test_missing_sensors_and_empty_steps_have_no_outgoing_edges():
    network, batch = make_network_and_batch()
    batch[:, :5, 2] = torch.nan
    batch[:, 17] = torch.nan
    _, graphs = network.encode(batch)
    assert graphs[:, 0, :, 2].count_nonzero() == 3  # the self-loop in each window
    assert (graphs[:, 1, :, 2] > 0).all()
    assert not network.graph_learner(batch)[..., 17].any()
    assert network(batch).isfinite().all()


def test_score_matches_equations_19_to_21():
    detector = make_small_detector().fit(TRAIN)
    errors = (READINGS - detector.expected(READINGS)["forecast"]).abs() / detector.standardizer_.scale
    validation_errors = errors[400:500]
    iqr = validation_errors.quantile(0.75) - validation_errors.quantile(0.25)
    expected = ((errors[500:] - validation_errors.median()) / (iqr + 0.01)).max(axis=1).clip(lower=0)
    np.testing.assert_allclose(detector.score(TEST, history=TRAIN), expected, rtol=1e-3, atol=1e-4)


def test_t_squared_matches_scipy_mahalanobis_on_observed_sensors():
    rng = np.random.default_rng(0)
    covariance = np.cov(rng.normal(size=(4, 9)))
    residuals = rng.normal(size=(30, 4))
    residuals[rng.random((30, 4)) < 0.2] = np.nan
    t_squared = np.nansum(whiten_residuals(residuals, covariance) ** 2, axis=1)
    for row, actual in zip(residuals, t_squared, strict=True):
        is_observed = np.isfinite(row)
        precision = np.linalg.inv(covariance[is_observed][:, is_observed])
        expected = mahalanobis(row[is_observed], np.zeros(is_observed.sum()), precision) ** 2
        assert actual == pytest.approx(expected)


def test_t_squared_detects_broken_correlation_that_maximum_misses():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 1)) + 0.1 * rng.normal(size=(1500, 3))).assign(idle=0.0)
    frame.iloc[1400, :3] = [1.0, -1.0, 0.0]
    alarms = {
        combiner: make_small_detector(combiner=combiner).fit(frame[:1200]).detect(frame[1200:])["alarm"]
        for combiner in ("max", "hotelling")
    }
    assert alarms["hotelling"][1400]
    assert not alarms["max"][1400]
    assert alarms["hotelling"].mean() < 0.05


@pytest.mark.parametrize(
    "parameters",
    [{"window": 12}, {"hidden": 6}, {"alpha": 0}, {"band": -1}, {"combiner": "mean"}, {"hops": 0}],
    ids=str,
)
def test_invalid_parameter_is_named_in_error(parameters):
    (name,) = parameters
    with pytest.raises(ValueError, match=name):
        make_small_detector(**parameters).fit(TRAIN)


@pytest.mark.parametrize("event_starts", [[20, 60, 100, 140], [20, 120], [20], [150], []])
def test_single_case_is_split_between_events_with_one_left_to_test(event_starts):
    labels = pd.Series(np.isin(np.arange(200), np.add.outer(event_starts, range(10))), TEST.index)
    (validation_case,), (test_case,) = split_validation_and_test([Case("single", TRAIN, TEST, labels)])
    assert pd.concat([validation_case.test, test_case.test]).equals(TEST)
    assert len(validation_case.test) > 0
    assert test_case.labels.any() == bool(event_starts)
    assert len(find_runs(validation_case.labels)) + len(find_runs(test_case.labels)) == len(event_starts)


def test_test_labels_affect_neither_thresholds_nor_selected_parameters(tmp_path):
    study = Study(Run("dtsmixnet", "example", "sim-water", "smoke", 0, tmp_path))
    original_results = study.evaluate_variants(make_variants({}))
    original_parameters = select_best_parameters(study)

    study.test_cases = [replace(case, labels=~case.labels) for case in study.test_cases]
    inverted_results = study.evaluate_variants(make_variants({}))
    assert select_best_parameters(study) == original_parameters
    assert inverted_results["AP"].item() != original_results["AP"].item()
    for threshold_name in ("label-free", "validation"):
        original_recall = original_results[f"recall, {threshold_name}"].item()
        assert inverted_results[f"false alarms, {threshold_name}"].item() == pytest.approx(original_recall)


def test_prepared_swat_has_the_row_counts_of_table_3():
    def make_recording(row_count):
        return pd.DataFrame({"level": 1.0}, pd.date_range("2015", periods=row_count, freq="s"))

    dataset = adc.load_dataset("sim-water")
    site = dataset.site.model_copy(update={"layout": "swat"})
    test = make_recording(449_919)
    raw_case = Case("swat", make_recording(496_800), test, test["level"] > 1)
    (case,) = prepare_cases(replace(dataset, site=site, cases=[raw_case]))
    assert len(case.train) == 47_520
    assert len(case.test) == 44_992  # the paper drops the last, partial block


@pytest.mark.parametrize(
    ("dataset", "metric", "expected_values"),
    [("batadal", "AP", {"pca": 0.603, "nearest": 0.664}), ("tep", "AUROC", {"pca": 0.884, "nearest": 0.881})],
)
@pytest.mark.usefixtures("unrounded_batadal")
def test_simple_baselines_match_known_results(dataset, metric, expected_values):
    cases = load_real_dataset(dataset).cases
    for name, expected in expected_values.items():
        detector = adc.make_detector(name, validation=0).fit(cases[0].train)
        actual = np.mean([ranking_metrics(detector.score(case.test), case.labels)[metric] for case in cases])
        assert actual == pytest.approx(expected, abs=0.003)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="reads the peak memory")
def test_training_on_127_sensors_stays_under_2_gb():
    code = (
        "from ad_companion.studies.bench.dtsmixnet import benchmark_dtsmixnet_memory\n"
        "assert benchmark_dtsmixnet_memory()['dts_peak_mb'] < 2000"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_memory_of_a_training_step_excludes_imports():
    """Only the wider network uses checkpointing, whose first call imports over 100 MB of modules."""
    code = (
        "from ad_companion.studies.bench.dtsmixnet import DTSMixNet, measure_width_costs\n"
        "megabytes = measure_width_costs(DTSMixNet(), 8, [32, 128])['memory (MB)']\n"
        "assert 0 < megabytes['rank 8', 128] < 150, megabytes"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
