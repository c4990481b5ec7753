"""Thresholds for a stated false-alarm rate."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.alarms.adaptive import AdaptiveQuantile, Conformal, FalseAlarmRate, RollingQuantile


def compute_alarms(rule, scores, calibration_count=999):
    """Calibrate `rule` on the first scores, and return whether each later score alarms."""
    thresholds = rule.fit(scores[:calibration_count]).update(scores[calibration_count:])
    return scores[calibration_count:] > thresholds


@given(st.integers(0, 1000), st.sampled_from([0.05, 0.1, 0.25]), st.integers(19, 60))
def test_alarms_match_the_p_values_of_eq_23_including_ties(seed, rate, size):
    scores = np.random.default_rng(seed).integers(0, 30, 200 + size).astype(float)
    alarms = compute_alarms(AdaptiveQuantile(rate, size, hold=0), scores, size)
    p_values = [(1 + np.sum(scores[row - size : row] >= scores[row])) / (size + 1) for row in range(size, len(scores))]
    assert list(alarms) == [p_value <= rate + 1e-12 for p_value in p_values]


def test_eq_22_matches_a_hand_calculation():
    state = RollingQuantile(0.2, size=9, hold=0, margin=0.25, safety=0.5).fit(range(1, 10))
    # The second largest is 8 and the median 5, so the threshold is 9.5, and scores up to 9.5 - 3 / 4 are admitted.
    assert list(state.update([9, np.nan, 8.25, 0])) == [9.5, 9.5, 9.5, 8.25 + (8.25 - 6) / 2]


@pytest.mark.parametrize("rate", [0.005, 0.01, 0.05, 0.1])
@pytest.mark.parametrize("distribution", ["normal", "exponential", "lognormal", "standard_cauchy"])
def test_conformal_rate_is_nominal_on_exchangeable_scores(distribution, rate):
    scores = getattr(np.random.default_rng(1), distribution)(size=200_999)
    tolerance = 0.15 if distribution == "standard_cauchy" else 0.06
    assert compute_alarms(Conformal(rate), scores).mean() == pytest.approx(rate, rel=tolerance)


@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_runs_of_false_alarms_do_not_lower_the_threshold(rate):
    scores = pd.Series(np.random.default_rng(0).normal(size=100_000) ** 2).rolling(30).mean().dropna().to_numpy()
    assert compute_alarms(Conformal(rate), scores).mean() < 2.5 * rate


@pytest.mark.parametrize("rule", [Conformal(), RollingQuantile()])
@pytest.mark.parametrize("fault_length", [5, 12, 40, 80, 5000])
def test_a_fault_of_any_length_does_not_raise_the_threshold(rule, fault_length):
    scores = np.random.default_rng(0).normal(size=fault_length + 3000)
    scores[2000 : 2000 + fault_length] += 1000
    thresholds = rule.fit(scores[:999]).update(scores[999:])
    assert thresholds.min() > 1.8 and thresholds.max() < 6.5


@pytest.mark.parametrize("rule", [Conformal(), RollingQuantile()])
@pytest.mark.parametrize("slope", [1, -1])
def test_threshold_follows_a_drift(rule, slope):
    rng = np.random.default_rng(0)
    level = slope * np.linspace(0, 5, 40_000)
    offsets = rule.fit(rng.normal(size=999)).update(level + rng.normal(size=40_000)) - level
    assert offsets.min() > 1.8 and offsets.max() < 4.5


@pytest.mark.parametrize("rule", [Conformal(), RollingQuantile()])
@pytest.mark.parametrize("shutdown_scale", [0.1, 0])
def test_threshold_recovers_after_a_shutdown(rule, shutdown_scale):
    scores = np.abs(np.random.default_rng(0).normal(size=8000))
    scores[1000:4000] *= shutdown_scale
    assert compute_alarms(rule, scores, 1000)[4000:].mean() < 0.02


@given(st.integers(0, 1000), st.integers(0, 600))
def test_thresholds_are_independent_of_chunking_and_of_the_unit(seed, split):
    rng = np.random.default_rng(seed)
    rule = Conformal(0.05, 99, 10)
    calibration_scores = rng.normal(size=50)
    scores = rng.normal(size=600) + 4 * (rng.random(30) < 0.2).repeat(20)
    expected = rule.fit(calibration_scores).update(scores)
    state = rule.fit(calibration_scores)
    assert np.array_equal(np.r_[state.update(scores[:split]), state.update(scores[split:])], expected)
    assert np.allclose(rule.fit(4 * calibration_scores - 7).update(4 * scores - 7), 4 * expected - 7)


def test_a_detector_meets_the_stated_rate_on_new_rows():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100_000, 3)))
    for name in ("spc", "pca", "fads"):
        detector = adc.make_detector(name, threshold=FalseAlarmRate(0.05)).fit(frame[:50_000])
        assert detector.detect(frame[50_000:])["alarm"].mean() == pytest.approx(0.05, rel=0.15)


def test_a_monitor_updates_an_adaptive_threshold_with_its_history(tmp_path):
    (tmp_path / "site.toml").write_text('preprocessing.step = "1min"')
    raw = make_sensor_readings(3000)
    monitor = adc.Monitor(tmp_path / "site.toml", adc.make_detector("pca", threshold="conformal")).fit(raw[:1000])
    expected = monitor.detect(raw[1000:])["threshold"]
    assert expected.nunique() > 3
    assert np.allclose(monitor.detect(raw[2500:], history=raw[:2500])["threshold"], expected[1500:])


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda: FalseAlarmRate(5), "fraction of the normal rows"),
        (lambda: FalseAlarmRate("1%"), "fraction of the normal rows"),
        (lambda: Conformal(0.0001), "at least 9999"),
        (lambda: Conformal(hold=-1), "hold"),
        (lambda: RollingQuantile(safety=0), "below safety=0"),
        (lambda: adc.make_detector("spc", threshold=0.01).fit(make_sensor_readings()), "a Budget or a FalseAlarmRate"),
        (
            lambda: adc.make_detector("spc", threshold=FalseAlarmRate(0.001)).fit(make_sensor_readings()),
            "needs 999 .* are 240",
        ),
    ],
)
def test_an_invalid_rule_raises_with_the_reason(make_invalid, message):
    with pytest.raises(ValueError, match=message):
        make_invalid()
