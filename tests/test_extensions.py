"""LatAD's trajectory features and DTS-MixNet's low-rank attention, against plain implementations and the contract."""

from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_sensor_readings
from dtaidistance import dtw
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import periodogram
from sklearn.linear_model import LinearRegression
from torch.profiler import profile

import ad_companion as adc
from ad_companion.data.features.scaling import Standardizer
from ad_companion.data.record import make_record
from ad_companion.data.site.schema import Site
from ad_companion.detectors.dtsmixnet.detector import ABLATIONS, DTSMixNet
from ad_companion.detectors.dtsmixnet.dtw_kernel import compute_dtw_on_cpu
from ad_companion.detectors.dtsmixnet.low_rank import LowRankTemporalEncoder, factorize_graphs
from ad_companion.detectors.dtsmixnet.sensor_graphs import (
    CrossVariableEncoder,
    compute_dtw_by_diagonals,
    mask_and_normalize_graphs,
)
from ad_companion.detectors.dtsmixnet.time_graph import CrossTemporalEncoder
from ad_companion.detectors.neural.training import use_seed
from ad_companion.detectors.trajectory import TrajectoryExtractor, compute_dynamics, make_phasors
from ad_companion.studies.latad.extensions import evaluate_shuffled_history

RECORD = make_sensor_readings(1100).assign(pump=0.0)
TRAIN = RECORD[:800]
TEST = RECORD[800:]
VARIANTS = {  # the detector, its parameters, and its expected warm-up
    "scales": ("latad", {"scales": (12, 30)}, 29),
    "context": ("latad", {"context": 2}, 17),
    "rank": ("dtsmixnet", {"rank": 2}, 10),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


@cache
def get_fitted(variant):
    name, parameters, _ = VARIANTS[variant]
    return adc.make_detector(name, "smoke", epochs=6, **parameters).fit(TRAIN)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def compute_last_dynamics(series, min_count=1.0):
    values = np.asfortranarray(np.column_stack([series, series]), float)
    return compute_dynamics(values, np.array([len(series) - 1]), make_phasors(len(series)), np.full(2, min_count))[0, 0]


# LatAD


def test_dynamics_skip_missing_readings():
    series = [np.nan, 1, 4, np.nan, 1, 6]  # the steps 1, 2, 4 and 5, whose mean is 3
    mean, slope, velocity, _ = compute_last_dynamics(series)
    assert (mean, slope, velocity) == pytest.approx((3, (4 - 1 - 2 + 6) / 10, (3 + 3 + 5) / 4))
    assert np.isnan(compute_last_dynamics(series, min_count=5.0)).all()
    assert compute_last_dynamics([np.nan, 7, np.nan, np.nan, np.nan]).tolist() == [7, 0, 0, 0]


@given(st.integers(5, 60), st.integers(0, 100))
def test_dynamics_match_numpy_and_scipy(length, seed):
    series = np.random.default_rng(seed).normal(5, 2, length)
    _, powers = periodogram(series, scaling="spectrum")
    slope, _ = np.polyfit(np.arange(length), series, 1)
    expected = [series.mean(), slope, np.abs(np.diff(series)).mean(), powers[1:3].sum() ** 0.5]
    assert_close(compute_last_dynamics(series), expected)


def test_the_innovation_is_the_residual_of_a_regression_on_the_training_windows():
    series = RECORD["s0"].reset_index(drop=True)
    means = series.rolling(4).mean()
    slopes = series.rolling(4).apply(lambda rows: np.polyfit(range(4), rows, 1)[0], raw=True)
    history = pd.concat([statistic.shift(lag) for lag in (4, 8) for statistic in (means, slopes)], axis=1).to_numpy()
    regression = LinearRegression().fit(history[11:500], means[11:500])

    record = make_record([RECORD[["s0", "s1"]]])
    identity = Standardizer(np.zeros(2), np.ones(2))
    extractor = TrajectoryExtractor.fit(record, np.arange(11, 500), identity, window=4, scales=[], context=2)
    innovations = extractor.compute_statistics(record, np.arange(500, len(series)))[:, 0, 0]
    assert_close(innovations, means[500:] - regression.predict(history[500:]))


def test_features_are_named_and_follow_the_six_statistics():
    features = get_fitted("scales").compute_features(TEST)
    assert list(features)[5:9] == ["s0 range", "s0 slope over 12", "s0 velocity over 12", "s0 band power over 12"]
    assert features["s1 velocity over 30"].corr(TEST["s1"].diff().abs().rolling(29).mean()) == pytest.approx(1)


def test_only_a_detector_with_context_detects_a_shuffled_history():
    train = pd.DataFrame({f"wave {period}": np.sin(2 * np.pi * np.arange(800) / period) for period in (53, 71, 97)})
    train += np.random.default_rng(0).normal(0, 0.02, train.shape)
    aurocs = [
        evaluate_shuffled_history(adc.make_detector("latad", "smoke", context=context).fit(train), train, seed=0)
        for context in (0, 1)
    ]
    assert aurocs[0] == pytest.approx(0.5, abs=0.01) and aurocs[1] > 0.9


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("latad", {"scales": (24, 4)}, r"scales=\(24, 4\) is invalid"),
        ("latad", {"scales": 24}, "scales=24 is invalid"),
        ("latad", {"context": -1}, "context=-1 is invalid"),
        ("latad", {"scales": [5000]}, "needs 5020 rows"),
        ("dtsmixnet", {"rank": 0}, "rank=0 is invalid"),
    ],
)
def test_invalid_parameters_raise(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        adc.make_detector(name, "smoke", **parameters).fit(TRAIN)


# DTS-MixNet


def build_low_rank_network(sensor_count, **parameters):
    detector = DTSMixNet(window=10, hidden=8, rank=3, **parameters)
    detector.landmarks_ = [4, 0, 2]
    detector.fixed_graph_ = np.ones((sensor_count, sensor_count), np.float32)
    with use_seed(0):
        return detector._build_network(sensor_count), torch.randn(3, 10, sensor_count)


@pytest.mark.parametrize("compute_dtw", [compute_dtw_on_cpu, compute_dtw_by_diagonals])
def test_dtw_to_landmarks_matches_dtaidistance(compute_dtw):
    series = np.random.default_rng(0).normal(size=(21, 9))
    landmarks = [20, 3, 3, 0]
    expected = [[dtw.distance(series[landmark], row, window=3) ** 2 for row in series] for landmark in landmarks]
    assert_close(compute_dtw(torch.tensor(series).float(), 2, torch.tensor(landmarks)), expected)


def test_factorized_graphs_are_exact_for_distant_groups_of_identical_sensors():
    window = torch.tensor([0.0, 0, 0, 9, 9, -9]).expand(1, 10, 6).clone()
    proxy = window.mT.clone()
    window[0, :3, 1] = torch.nan
    expected = mask_and_normalize_graphs(CrossVariableEncoder(5, 1.5, 1.5, None)(proxy), window, 5)
    landmarks = torch.tensor([0, 1, 4, 5])  # two are in the first group
    graphs = factorize_graphs(CrossVariableEncoder(5, 1.5, 1.5, None, landmarks)(proxy), landmarks, window, 5)
    assert_close(graphs.to_dense().detach(), expected.detach())


def test_the_low_rank_encoder_equals_the_dense_one_with_the_products_of_its_factors():
    with use_seed(0), torch.no_grad():
        encoder = LowRankTemporalEncoder(7, head_count=2, layer_count=2, rank=3)
        encoder.self_up.weight.normal_()
        dense = CrossTemporalEncoder(7, head_count=2, layer_count=2)
        dense.self_weight.copy_(encoder.self_diagonal.diag() + encoder.self_up.weight @ encoder.self_down.weight)
        factors = zip(encoder.message_up.weight.chunk(2, 1), encoder.message_down.weight.chunk(2), strict=True)
        dense.message_projection.weight.copy_(torch.cat([up @ down for up, down in factors]))
        inputs = torch.randn(3, 10, 7), torch.randn(3, 2, 10, 10).softmax(3)
        assert_close(encoder(*inputs), dense(*inputs))


@pytest.mark.parametrize("chunk_size", [1, 2**19])
def test_factorized_graphs_give_the_forecast_and_gradients_of_their_dense_form(chunk_size, monkeypatch):
    monkeypatch.setattr("ad_companion.detectors.dtsmixnet.network.LOW_RANK_CHUNK_SIZE", chunk_size)
    network, batch = build_low_rank_network(7)
    results = []
    for is_dense in False, True:
        proxy, graphs = network.encode(batch)
        forecast = network.mixer(proxy, graphs.to_dense() if is_dense else graphs)
        results.append([forecast.detach(), *torch.autograd.grad(forecast.sum(), list(network.parameters()))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_no_tensor_of_a_low_rank_training_step_has_two_sensor_axes():
    network, batch = build_low_rank_network(101)
    with profile(record_shapes=True) as profiler:
        network(batch).sum().backward()
    assert max(shape.count(101) for event in profiler.events() for shape in event.input_shapes) == 1


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_rank_combines_with_each_ablation(ablation):
    network, batch = build_low_rank_network(7, **ABLATIONS[ablation])
    assert network(batch).isfinite().sum() == 3 * 7


def test_a_rank_above_the_sensor_count_trains_and_its_graph_is_normalized():
    detector = adc.make_detector("dtsmixnet", "smoke", rank=50).fit(TRAIN)
    assert sorted(detector.landmarks_) == [0, 1, 2, 3, 4]
    graph = detector.inside(TEST)["graph"]
    assert_close(graph.sum(axis=1), 1)
    assert graph.min(axis=None) >= 0


@pytest.mark.parametrize("threshold", ["sigma", adc.Budget(2, "day")])
def test_recalibration_equals_a_new_fit(threshold):
    original = adc.make_detector("dtsmixnet", "smoke", threshold=threshold).fit(TRAIN)
    original_detections = original.detect(TEST)
    expected = adc.make_detector("dtsmixnet", "smoke", threshold=threshold, combiner="hotelling", smoothing=4).fit(
        TRAIN
    )
    actual = original.recalibrate(TRAIN, "hotelling", 4)
    assert actual.get_params() == expected.get_params()
    pd.testing.assert_frame_equal(actual.detect(TEST, history=TRAIN), expected.detect(TEST, history=TRAIN))
    assert original.detect(TEST).equals(original_detections)
    with pytest.raises(ValueError, match="training columns"):
        original.recalibrate(TRAIN[TRAIN.columns[::-1]], "max", 1)


# The contract


@each_variant
def test_a_score_depends_on_exactly_its_history(variant):
    detector = get_fitted(variant)
    expected_warmup = VARIANTS[variant][2]
    assert detector.warmup_ == detector.history_ == expected_warmup
    scores = detector.score(TEST).to_numpy()
    assert np.isnan(scores).tolist() == [row < expected_warmup for row in range(len(TEST))]
    spiked = TEST.copy()
    spiked.iloc[137, 2] += 30 * TRAIN["s2"].std()
    changed_rows = np.flatnonzero(np.abs(detector.score(spiked).to_numpy() - scores) > 1e-5)
    assert (changed_rows[0], changed_rows[-1]) == (137, 137 + expected_warmup)


@each_variant
@pytest.mark.parametrize(("column", "offset"), [("s2", 500), ("s2", -500), ("pump", 1)])
def test_a_spike_alarms_and_is_attributed(variant, column, offset):
    spiked = TEST.copy()
    spiked.loc[TEST.index[137], column] += offset
    detections, attributions = get_fitted(variant).detect_and_explain(spiked)
    assert detections["alarm"].iloc[137]
    assert (np.sign(offset) * attributions.iloc[137]).idxmax() == column


@each_variant
def test_chunks_and_breaks_score_like_the_batch(variant):
    detector = get_fitted(variant)
    boundaries = [0, 100, 101, 105, len(TEST)]
    chunks = [detector.score(TEST[start:stop], history=RECORD[: 800 + start]) for start, stop in pairwise(boundaries)]
    assert_close(pd.concat(chunks), detector.score(RECORD)[800:])
    later = TEST[150:].shift(freq="1D")
    assert_close(detector.score(pd.concat([TEST[:150] + 50, later]))[150:], detector.score(later))


@each_variant
@pytest.mark.parametrize("rows", [slice(100, 130), slice(100, None)])
def test_a_missing_sensor_is_no_alarm(variant, rows):
    frame = TEST.copy()
    frame.iloc[rows, 1] = np.nan
    detections = get_fitted(variant).detect(frame, history=TRAIN)
    assert np.isfinite(detections["score"]).all()
    assert (detections["alarm"] & ~get_fitted(variant).detect(TEST, history=TRAIN)["alarm"]).mean() < 0.02


@each_variant
def test_a_saved_and_streamed_monitor_equals_the_batch(variant, tmp_path):
    raw = RECORD.copy()
    raw.iloc[900, 2] = 1e4
    raw.iloc[950:960, 1] = np.nan
    raw.iloc[1000:1030] = np.nan
    monitor = adc.Monitor(Site(), get_fitted(variant)).fit(raw[:800])
    expected = monitor.detect(raw[800:], history=raw[:800])
    monitor.save(tmp_path / "monitor")
    stream = adc.load_monitor(tmp_path / "monitor").stream(history=raw[:800])
    streamed = pd.concat([stream.push(raw[start:stop]) for start, stop in pairwise([800, 801, 802, 905, 1010, 1100])])
    assert_close(streamed["score"].astype(float), expected["score"])
    assert list(streamed["alarm"]) == list(expected["alarm"])
