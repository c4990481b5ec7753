"""Behavior that is specific to `auto`. The contract test covers the rest."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import load_real_dataset, make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import multivariate_normal
from test_contract import EXCEPTIONS, RELAXED_LIMITS

import ad_companion as adc
from ad_companion.alarms.events import group_alarms
from ad_companion.data.record import make_record
from ad_companion.detectors.auto.detector import OPTIONAL_PARTS, Auto
from ad_companion.detectors.auto.predictors import compute_conditional_residuals
from ad_companion.detectors.auto.regimes import GaussianMixture, predict_from_peers
from ad_companion.detectors.auto.shapes import SHAPE_WINDOWS, iterate_shape_features
from ad_companion.detectors.auto.training_data import subsample_record
from ad_companion.detectors.kernels.trailing_sum import compute_trailing_sum
from ad_companion.evaluation.metrics import ranking_metrics

READINGS = make_sensor_readings(4000, columns=6)
TRAIN = READINGS[:2000]
TEST = READINGS[2000:]


@pytest.fixture(scope="module")
def default_detector():
    return adc.make_detector().fit(TRAIN)


def test_auto_is_the_default_and_has_no_contract_exemption(default_detector):
    assert type(default_detector) is Auto
    assert "auto" not in {name for name, _ in EXCEPTIONS | RELAXED_LIMITS}


@given(arrays(bool, (5, 4)))
def test_conditional_residuals_match_the_conditional_gaussian(is_missing):
    rng = np.random.default_rng(0)
    covariance = np.cov(rng.normal(size=(4, 8)))
    values = rng.normal(size=(5, 4))
    precision = np.linalg.inv(covariance)
    residuals, _, _ = compute_conditional_residuals(np.where(is_missing, np.nan, values), precision)
    assert np.array_equal(np.isnan(residuals), is_missing)
    for row, column in np.argwhere(~is_missing):
        peers = [peer for peer in np.flatnonzero(~is_missing[row]) if peer != column]
        coefficients = np.linalg.solve(covariance[peers][:, peers], covariance[peers, column])
        conditional_mean = coefficients @ values[row, peers]
        conditional_variance = covariance[column, column] - coefficients @ covariance[peers, column]
        expected = (values[row, column] - conditional_mean) / np.sqrt(conditional_variance)
        assert residuals[row, column] * np.sqrt(precision[column, column]) == pytest.approx(expected)


@given(arrays(bool, (6, 4)), st.integers(1, 3))
def test_mixture_prediction_matches_the_textbook_formula(is_missing, regime_count):
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.5, (regime_count, 4))
    covariances = np.array([np.cov(rng.normal(size=(4, 10))) for _ in means])
    mixture = GaussianMixture(-np.linalg.slogdet(covariances)[1] / 2, means, np.linalg.inv(covariances))
    values = np.where(is_missing, np.nan, rng.normal(size=(6, 4)))
    bounds = np.tile([[-np.inf], [np.inf]], 4)
    predictions, stds = predict_from_peers(mixture, values, bounds, isolation_limits=np.full(4, np.inf))
    for row, column in np.ndindex(6, 4):
        peers = [peer for peer in np.flatnonzero(~is_missing[row]) if peer != column]
        moments = []
        weights = []
        for mean, covariance in zip(means, covariances, strict=True):
            peer_covariance = covariance[np.ix_(peers, peers)]
            weights.append(multivariate_normal.pdf(values[row, peers], mean[peers], peer_covariance) if peers else 1)
            coefficients = np.linalg.solve(peer_covariance, covariance[peers, column])
            conditional_mean = mean[column] + coefficients @ (values[row] - mean)[peers]
            variance = covariance[column, column] - coefficients @ covariance[peers, column]
            moments.append([conditional_mean, variance + conditional_mean**2])
        first_moment, second_moment = np.average(moments, axis=0, weights=weights)
        assert predictions[row, column] == pytest.approx(first_moment, abs=1e-6)
        assert stds[row, column] ** 2 == pytest.approx(second_moment - first_moment**2, abs=1e-6)


def test_shape_features_match_pandas():
    values = np.random.default_rng(0).normal(size=(200, 2))
    values[[90, 130, 131], 1] = np.nan
    all_features = iterate_shape_features(values, np.arange(200))
    for window, features in zip(SHAPE_WINDOWS, all_features, strict=True):
        windows = pd.DataFrame(values).rolling(window, min_periods=1)
        largest_changes = pd.DataFrame(values).diff().abs().fillna(0).rolling(window).max()
        expected = np.array([windows.mean(), windows.std(ddof=0), windows.max(), -windows.min(), largest_changes])
        is_valid = ~np.isnan(features[0])
        assert is_valid[0].tolist() == [False] * (window - 1) + [True] * (201 - window)
        np.testing.assert_allclose(features[[0, 1, 3, 4, 5]][:, is_valid], expected.mT[:, is_valid], atol=1e-5)


@given(arrays(float, (30, 2), elements=st.floats(-9, 9) | st.just(np.nan)), st.integers(1, 40), st.integers(1, 29))
def test_trailing_sum_matches_pandas(values, window, break_index):
    segments = np.split(values, [break_index])
    expected = pd.concat(pd.DataFrame(segment).rolling(window, min_periods=0).sum() for segment in segments)
    rows_since_break = np.concatenate([np.arange(len(segment)) for segment in segments])
    np.testing.assert_allclose(compute_trailing_sum(values, rows_since_break, window), expected, atol=1e-9)


@pytest.mark.parametrize("fault", ["offset", "noise", "frozen", "drift"])
def test_fault_alarms_and_is_attributed_to_its_sensor(default_detector, fault):
    std = TRAIN["s2"].std()
    normal_values = TEST["s2"].to_numpy()[500:700]
    test = TEST.copy()
    test.iloc[500:700, 2] = {
        "offset": normal_values - 1.5 * std,
        "noise": normal_values + np.random.default_rng(0).normal(0, 2 * std, 200),
        "frozen": normal_values[0],
        "drift": normal_values + np.linspace(0, 3 * std, 200),
    }[fault]
    detections, attributions = default_detector.detect_and_explain(test, TRAIN)
    assert detections["alarm"][600:700].mean() > (0.5 if fault == "noise" else 0.9)
    assert not detections["alarm"][730:800].any()
    assert attributions[600:700].abs().mean().idxmax() == "s2"
    expected_signs = {"offset": -1, "drift": 1}
    if fault in expected_signs:
        assert np.sign(attributions["s2"][600:700].mean()) == expected_signs[fault]


def test_expected_interval_holds_normal_readings_and_excludes_a_fault(default_detector):
    test = TEST.copy()
    test.iloc[500:700, 2] -= 2 * TRAIN["s2"].std()
    test.iloc[50, 4] = np.nan
    expectation = default_detector.expected(test, TRAIN)
    assert list(expectation.columns) == [(name, sensor) for name in ("expected", "low", "high") for sensor in TEST]
    assert expectation["expected"].isna().equals(test.isna())
    is_inside = (expectation["low"] <= test) & (test <= expectation["high"])
    assert 0.98 < is_inside[:500].mean(axis=None) < 1
    assert is_inside["s2"][500:700].mean() < 0.05
    assert is_inside["s3"][510:700].mean() > 0.8
    errors = (expectation["expected"] - TEST)["s2"][500:700]
    assert errors.abs().mean() < 0.4 * TRAIN["s2"].std()
    assert not (default_detector.explain(test, TRAIN) * (test - expectation["expected"]) < 0).any(axis=None)


def test_attribution_goes_to_the_redundant_sensor_that_changed():
    noise = np.random.default_rng(0).normal(0, 0.1, len(READINGS))
    readings = READINGS[["s0"]].assign(duplicate=READINGS["s0"] + noise)
    detector = Auto().fit(readings[:2000])
    for column in readings:
        test = readings[2000:].copy()
        test.loc[test.index[500:510], column] += 6 * readings[column].std()
        assert detector.explain(test)[column][500:510].min() > 0.6


def test_coarse_sensor_that_is_constant_at_a_new_level_does_not_alarm():
    readings = READINGS.assign(coarse=np.random.default_rng(0).normal(0, 0.1, 4000).cumsum().round(1) % 7)
    readings["coarse"] = readings["coarse"][::2].reindex(readings.index).ffill()
    readings.iloc[2500:2560, -1] = readings.iloc[2500, -1]
    assert not Auto().fit(readings[:2000]).detect(readings[2000:])["alarm"][500:560].any()


def test_scores_do_not_depend_on_chunk_boundaries(monkeypatch):
    readings = make_sensor_readings(9000, columns=70).mask(np.random.default_rng(0).random((9000, 70)) < 0.001)
    monkeypatch.setattr("ad_companion.detectors.auto.detector.CHUNK_CELL_COUNT", 70 * 3000)
    readings.iloc[4100:4500, 3] = 7.0
    readings.iloc[7000:, 5] = (readings.iloc[7000:, 5] / 20).round() * 20
    detector = Auto().fit(readings[:1000])
    expected = detector.detect(readings[1000:])["score"]
    np.testing.assert_allclose(expected, detector.score(readings[1000:]), rtol=1e-6)
    for start in (4200, 7400):
        scores = detector.score(readings[start:][:300], history=readings[:start])
        np.testing.assert_allclose(scores, expected[start - 1000 :][:300], rtol=1e-6)


def test_subsample_spans_the_record_with_a_break_before_each_segment():
    readings = pd.DataFrame(np.arange(30_000.0)[:, None] * np.ones(125))
    sample = subsample_record(make_record([readings]))
    assert len(sample) == 20_000
    assert (sample.rows_since_break == 0).sum() == 100
    assert sample.readings.iloc[-1, 0] == 29_899


def test_daily_profile_needs_a_week_of_training_and_then_timestamps():
    readings = make_sensor_readings(24 * 30, step="1h")
    readings["s0"] += 5 * readings["s0"].std() * np.sin(readings.index.hour / 24 * 2 * np.pi)
    detector = Auto().fit(readings[:500])
    assert detector.detect(readings[500:].shift(freq="12h"))["alarm"].mean() > 0.9
    assert detector.detect(readings[500:])["alarm"].mean() < 0.1
    with pytest.raises(ValueError, match="need timestamps"):
        detector.score(readings.to_numpy())
    assert Auto().fit(readings[:150]).residual_model_.input_encoder.harmonic_count == 0


@pytest.mark.parametrize(("glitch_count", "length", "magnitude"), [(3, 1, 1000), (9, 1, 1000), (3, 30, 20)])
def test_fault_is_detected_despite_recurring_glitches_in_training(glitch_count, length, magnitude):
    std = TRAIN["s0"].std()
    train = TRAIN.copy()
    for start in np.linspace(100, 1900, glitch_count).astype(int):
        train.iloc[start : start + length, 0] += magnitude * std
    test = TEST.copy()
    test.iloc[500:520, 0] += 6 * std
    assert Auto().fit(train).detect(test)["alarm"][500:520].mean() > 0.5


def test_daylight_saving_change_keeps_the_alarm_rate_low():
    readings = make_sensor_readings(6000, step="10min").shift(freq="64D").tz_localize("UTC").tz_convert("Europe/Berlin")
    local_hours = readings.index.hour + readings.index.minute / 60
    readings["s0"] += 10 * readings["s0"].std() * np.sin(local_hours / 24 * 2 * np.pi)
    assert readings.index[3000].dst() != readings.index[-1].dst()
    assert Auto().fit(readings[:3000]).detect(readings[3000:])["alarm"].mean() < 0.05


def test_sparse_column_is_not_monitored():
    with pytest.warns(UserWarning, match="too few readings.*s5") as caught:
        detector = Auto().fit(TRAIN.assign(s5=TRAIN["s5"][-50:]))
    assert caught[0].filename == __file__
    assert detector.explain(TEST)["s5"].eq(0).all()
    assert detector.detect(TEST)["alarm"].mean() < 0.02


def test_fault_of_a_slowly_sampled_sensor_is_one_event():
    readings = READINGS.assign(s5=READINGS["s5"][::18])
    readings.iloc[2500:2900, 5] += 8 * TRAIN["s5"].std()
    detector = Auto().fit(readings[:2000])
    detections = detector.detect(readings[2000:], readings[:2000])
    assert len(group_alarms(detections["alarm"][500:900])) == 1
    np.testing.assert_allclose(detector.score(readings[2605:], readings[:2605]), detections["score"][605:], rtol=1e-6)


def test_recurring_binary_event_stays_within_the_budget():
    is_door_open = np.random.default_rng(0).random(12_000) < 0.004
    readings = make_sensor_readings(12_000).assign(door=is_door_open.astype(float))
    detector = Auto(adc.Budget(10, 8000)).fit(readings[:4000])
    assert len(group_alarms(detector.detect(readings[4000:])["alarm"])) <= 20


def test_only_outputs_alarm():
    train = TRAIN.assign(weather=np.random.default_rng(0).normal(size=2000))
    test = TEST.assign(weather=np.random.default_rng(1).normal(size=2000))
    test.iloc[500, -1] = 40
    test.iloc[900, 0] += 20 * TRAIN["s0"].std()
    detections, attributions = Auto(outputs=["s0"]).fit(train).detect_and_explain(test)
    assert detections["alarm"].iloc[900]
    assert not detections["alarm"].iloc[500]
    assert attributions["s0"].abs().eq(1).all()


def test_site_supplies_outputs_and_cycles_whose_starts_are_not_scored():
    data = adc.load_dataset("sim-ro")
    case = data.cases[0]
    detector = adc.Monitor(data.site).fit(case.train).detector_
    assert detector.outputs == data.site.with_role("output")
    is_cleaning = data.site.cycles.find_change_points(case.test)
    assert is_cleaning.any()
    scores = detector.score(case.test, case.train)
    assert scores[is_cleaning].isna().all()
    assert scores.notna().mean() > 0.9
    np.testing.assert_allclose(detector.score(case.test[700:], case.test[:700]), scores[700:], rtol=1e-6)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"without": ["unknown"]}, "without must be"),
        ({"without": "peers"}, "without must be"),
        ({"outputs": ["s9"]}, "outputs must be"),
        ({"outputs": []}, "outputs must be"),
        ({"cycles": adc.CycleRule("s0", jump=1e-9)}, "inside a cycle"),
    ],
)
def test_invalid_parameter_is_named_in_the_error(parameters, message):
    with pytest.raises(ValueError, match=message):
        Auto(**parameters).fit(TRAIN)


@pytest.mark.parametrize("row_count", [20, 21, 40])
def test_scores_are_finite_with_fewer_rows_than_columns(row_count):
    readings = make_sensor_readings(200, columns=60)
    detections = Auto().fit(readings[:row_count]).detect(readings[row_count:])
    assert np.isfinite(detections[["score", "threshold"]]).all(axis=None)


def test_every_row_is_scored_without_any_one_part():
    for without in [*([part] for part in OPTIONAL_PARTS), OPTIONAL_PARTS]:
        detections, attributions = Auto(without=without).fit(TRAIN[:300]).detect_and_explain(TEST[:100])
        assert np.isfinite(detections["score"]).all() and np.isfinite(attributions).all(axis=None)


@pytest.mark.usefixtures("unrounded_batadal")
def test_rounded_batadal_test_files_keep_a_low_false_alarm_rate():
    case = load_real_dataset("batadal").cases[0]
    detections = Auto().fit(case.train).detect(case.test)
    ablated_detections = Auto(without=("rounding",)).fit(case.train).detect(case.test)
    assert detections["alarm"][~case.labels].mean() < 0.05
    assert ranking_metrics(detections["score"], case.labels)["AP"] > 0.85
    assert ablated_detections["score"].median() > 2 * detections["score"].median()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_million_rows_of_fifty_columns_need_under_two_gigabytes():
    code = """
from ad_companion.studies.bench.auto import benchmark_auto_memory
assert benchmark_auto_memory()["auto_peak_mb"] < 2000
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parent)
