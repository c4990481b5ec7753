"""SADS and FADS with roles, physics and cycles, and their components against independent references."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from conftest import make_sensor_readings
from statsmodels.tsa.stattools import grangercausalitytests

import ad_companion as adc
from ad_companion.alarms.causes import slow_evidence
from ad_companion.detectors.ro_physics import ROPhysics, predict_permeate_conductivity
from ad_companion.detectors.sads_fads.pathways import combine_alarms
from ad_companion.evaluation.causality import compute_granger_p_value

DATASET = adc.load_dataset("sim-ro", scale=0.5)
CASE = DATASET.cases[0]
both_detectors = pytest.mark.parametrize("name", ["sads", "fads"])


@cache
def fit_with_physics(name):
    site = DATASET.site
    roles = {"inputs": site.with_role("input"), "outputs": site.with_role("output")}
    return adc.make_detector(name, "smoke", physics=ROPhysics(), cycles=site.cycles, **roles).fit(CASE.train)


@both_detectors
def test_scores_with_physics_and_cycles_depend_only_on_the_declared_history(name):
    detector = fit_with_physics(name)
    readings = CASE.readings
    all_scores = detector.score(readings)
    all_causes = detector.root_causes(readings)
    for start in range(1400, 2000, 150):
        chunk = readings[start : start + 150]
        chunk_scores = detector.score(chunk, history=readings[start - detector.history_ : start])
        np.testing.assert_allclose(chunk_scores, all_scores[chunk.index], rtol=1e-3, atol=1e-4)
        expected = all_causes[all_causes["time"].isin(chunk.index)]["contribution"]
        np.testing.assert_allclose(detector.root_causes(chunk, readings[:start])["contribution"], expected, atol=1e-6)


@both_detectors
def test_rows_after_a_cleaning_are_not_scored(name):
    is_change_point = CASE.test["FeedFlow"].diff().abs() > 7
    is_in_buffer = is_change_point.rolling(6, min_periods=1).max() > 0
    scores = fit_with_physics(name).score(CASE.test, history=CASE.train)
    assert is_change_point.any()
    assert scores[is_in_buffer].isna().all()
    assert scores.notna().mean() > 0.8


@both_detectors
def test_missing_physics_input_leaves_only_dependent_outputs_unscored(name):
    tables = fit_with_physics(name).detect_outputs(CASE.test.assign(PermeateFlow=np.nan))
    assert tables["ConcentrateFlow"]["score"].isna().all()
    assert not tables["ConcentrateFlow"]["alarm"].any()
    assert tables["DifferentialPressure"]["score"].notna().mean() > 0.7


@both_detectors
def test_root_causes_are_empty_without_alarms(name):
    frame = make_sensor_readings()
    detector = adc.make_detector(name, "smoke", outputs=["s0"]).fit(frame)
    assert detector.root_causes(frame.assign(s0=np.nan)).empty


@both_detectors
@pytest.mark.filterwarnings("ignore:.*too sparse")
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"outputs": ["flow"]}, "'flow' has a role"),
        ({"inputs": "s0"}, "lists of names"),
        ({"physics": ROPhysics()}, "need the columns"),
        ({"physics": np.sqrt}, "Physics"),
        ({"cycles": adc.CycleRule("flow", 1)}, "indicator.'flow'"),
        ({"cycles": adc.CycleRule("s0", 1e-9)}, "cycle"),
        ({"threshold": "median"}, "'sigma'"),
        ({"validation": 1.5}, "validation=1.5"),
        ({"windw": 3}, "no parameter 'windw'"),
    ],
)
def test_invalid_parameter_is_named_in_the_error(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        adc.make_detector(name, "smoke", **parameters).fit(make_sensor_readings())


def test_sads_uses_held_out_rows_only_for_early_stopping_and_its_limit():
    frame = make_sensor_readings()
    original = adc.make_detector("sads", "smoke", outputs=["s0"], epochs=1).fit(frame)
    frame[960:] = make_sensor_readings(seed=3)[960:] * 1.1
    refitted = adc.make_detector("sads", "smoke", outputs=["s0"], epochs=1).fit(frame)
    assert original.detect_outputs(frame)["s0"]["predicted"].equals(refitted.detect_outputs(frame)["s0"]["predicted"])
    assert original.output_limits_.nominal != refitted.output_limits_.nominal


def test_sads_has_converged_only_if_every_network_stopped_early():
    frame = make_sensor_readings().assign(constant=1.0)
    assert adc.make_detector("sads", "smoke", outputs=["constant"], epochs=1).fit(frame).converged_  # no network
    assert not adc.make_detector("sads", "smoke", outputs=["constant", "s0"], epochs=1).fit(frame).converged_


def test_sads_limit_is_eq_17_on_the_held_out_rows():
    table = fit_with_physics("sads").detect_outputs(CASE.train)["ConcentratePressure"]
    held_out_scores = table["score"][int(0.8 * len(table)) :].dropna()
    assert table["threshold"].iloc[-1] == pytest.approx(held_out_scores.mean() + 3 * held_out_scores.std(ddof=0))


def test_fads_matches_ordinary_least_squares_on_differences():
    frame = make_sensor_readings()
    table = adc.make_detector("fads", outputs=["s0"], validation=0).fit(frame).detect_outputs(frame)["s0"]
    differences = frame.diff().dropna()
    residuals = sm.OLS(differences["s0"], sm.add_constant(differences.drop(columns="s0"))).fit().resid
    np.testing.assert_allclose(table["residual"][1:], residuals, atol=1e-7)
    assert table["threshold"].iloc[0] == pytest.approx(3 * residuals.std(ddof=0))


def test_fads_warns_about_outputs_that_are_too_sparse_to_monitor():
    frame = make_sensor_readings()
    frame.iloc[::2, 0] = np.nan
    with pytest.warns(UserWarning, match=r"cannot monitor \['s0'\]"):
        adc.make_detector("fads").fit(frame)


def test_fads_has_few_false_alarms_with_collinear_sensors():
    frame = make_sensor_readings(2400)
    frame["copy"] = 2 * frame["s0"]
    assert adc.make_detector("fads").fit(frame[:1200]).detect(frame[1200:])["alarm"].mean() < 0.03


@pytest.mark.parametrize("lag", [1, 3, 12])
def test_granger_p_value_matches_statsmodels(lag):
    differences = make_sensor_readings(300)[["s0", "s1"]].diff().dropna()
    test_results, _ = grangercausalitytests(differences, [lag])[lag]
    expected = test_results["ssr_ftest"][1]
    assert compute_granger_p_value(differences["s1"], differences["s0"], lag) == pytest.approx(expected)


def test_permeate_conductivity_matches_eq_34_by_hand():
    # Twice the permeate flow halves the concentration, whatever the sensor reads on that row.
    readings = pd.DataFrame({"PermeateFlow": [300, 600.0], "PermeateConductivity": [8, 999.0]})
    readings = readings.assign(FeedConductivity=250.0, Recovery=70.0, FeedTemperature=77.0)
    np.testing.assert_allclose(predict_permeate_conductivity(readings), [np.nan, 4])


def test_contributions_match_eq_27_by_hand():
    # The third row has an alarm, so the baseline is 1 and 3 for a, and 10 and 30 for b.
    features = pd.DataFrame({"a": [1.0, 3, 100, 6], "b": [10.0, 30, 100, 0]})
    attribution = slow_evidence(features, pd.Series([True, True, False, True]), pd.Series({"a": -3.0, "b": 1.0}))
    np.testing.assert_allclose(attribution.contributions.iloc[-1], [0.75 * 4 / 2**0.5, 0.25 * -2 / 2**0.5])


def test_slow_alarm_is_forward_filled_for_one_step_only():
    start = pd.Timestamp("2024-01-01")
    slow = pd.Series([False, False, True, False], start + pd.to_timedelta([-1, 0, 1, 9], unit="h"))
    fast = pd.Series([True, False, False, True, False, False], pd.date_range(start, periods=6, freq="30min"))
    assert list(combine_alarms(slow, fast)["source"][start:][:6]) == ["FADS", "", "SADS", "both", "", ""]
