"""NST-Net's Algorithm A1, its slow drift, and the metrics that evaluate detectors on them."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.evaluation.complementarity import compute_complementarity
from ad_companion.evaluation.metrics import compute_top_k_metrics, point_adjusted
from ad_companion.evaluation.rule_health import compute_burstiness
from ad_companion.evaluation.site_injection import (
    find_correlated_variables,
    get_default_cooldown,
    inject_anomalies,
    inject_drift,
)

seeds = st.integers(0, 2**16)
outage_fractions = st.sampled_from([0, 0.2, 0.7])


def make_readings(seed, row_count=700, outage_fraction=0.2):
    rng = np.random.default_rng(seed)
    daily = np.sin(np.arange(row_count) * np.pi / 24)
    columns = {"a": daily, "b": 5 - 3 * daily, "c": 0 * daily, "rain": rng.poisson(0.02, row_count), "flat": 1.0}
    frame = pd.DataFrame(columns, pd.date_range("2025", periods=row_count, freq="30min"), dtype=float)
    frame[["a", "b", "c"]] += rng.normal(0, 0.1, (row_count, 3))
    is_outage = np.repeat(rng.random((row_count // 20, 5)) < outage_fraction, 20, axis=0)
    is_dropout = rng.random(frame.shape) < outage_fraction / 10
    return frame.mask(is_outage | is_dropout)


@cache
def load_case_with_the_length_of_p1():
    return adc.load_dataset("sim-site", scale=12384 / 12960).cases[0]


def find_changed_cells(test, injected):
    return (injected.readings != test) & test.notna()


@given(seeds, st.sampled_from([0.02, 0.05, 0.1, 0.2]), st.sampled_from([0.5, 1, 2]), outage_fractions)
def test_faults_are_separated_and_change_only_labeled_observed_cells(seed, density, severity, outage_fraction):
    test = make_readings(seed, outage_fraction=outage_fraction)
    original = test.copy()
    injected = inject_anomalies(test, make_readings(seed + 1), density, severity, seed)
    starts = test.index.get_indexer(injected.causes["start"])
    ends = test.index.get_indexer(injected.causes["end"])
    assert test.equals(original)
    assert len(starts) > 0
    assert (starts[1:] - ends[:-1] > get_default_cooldown(density)).all()
    assert starts[0] >= 72
    assert ends[-1] < len(test) - 72
    assert injected.readings.isna().equals(test.isna())
    assert injected.labels.sum() == (ends - starts + 1).sum() < density * len(test) + 12

    is_changed = find_changed_cells(test, injected)
    is_in_fault = pd.DataFrame(False, test.index, test.columns)
    for fault in injected.causes.itertuples():
        assert test.loc[fault.start : fault.end, fault.variables].notna().all(axis=None)
        assert "flat" not in fault.variables
        assert is_changed.loc[fault.start : fault.end, fault.variables[0]].any()
        is_in_fault.loc[fault.start : fault.end, fault.variables] = True
    assert not (is_changed & ~is_in_fault).any(axis=None)


@given(seeds, outage_fractions)
def test_drift_changes_only_labeled_observed_cells(seed, outage_fraction):
    test = make_readings(seed, outage_fraction=outage_fraction)
    injected = inject_drift(test, make_readings(seed + 1), seed=seed)
    (fault,) = injected.causes.itertuples()
    is_changed = find_changed_cells(test, injected)
    assert len(test[fault.start : fault.end]) == 280
    assert injected.readings.isna().equals(test.isna())
    assert is_changed.any(axis=None)
    assert not is_changed[~injected.labels].any(axis=None)


@pytest.mark.parametrize("mode", ["spike", "drop", "shift", "variance", "frozen", "contextual", "drift"])
def test_fault_has_the_amplitude_and_shape_of_its_mode(mode):
    test = make_readings(1, 2000, outage_fraction=0)[["a", "b"]]
    normal = make_readings(2, outage_fraction=0)
    if mode == "drift":
        injected = inject_drift(test, normal, severity=2)
    else:
        injected = inject_anomalies(test, normal, density=0.2, severity=2, modes=[mode])
    amplitudes = 2 * (normal.quantile(0.99) - normal.quantile(0.01))[["a", "b"]]
    offsets = ((injected.readings - test) / amplitudes)[injected.labels]

    match mode:
        case "spike" | "drop":
            steps = ((injected.readings - test.shift()) / amplitudes)[injected.labels]
            np.testing.assert_allclose(steps, 1 if mode == "spike" else -1)
        case "shift":
            assert set(offsets["a"].round(9)) == set(offsets["b"].round(9)) == {-1, 1}
        case "variance":
            np.testing.assert_allclose(offsets.std(), 1, atol=0.15)
        case "frozen":
            for fault in injected.causes.itertuples():
                assert (injected.readings[fault.start : fault.end] == test.loc[fault.start]).all(axis=None)
        case "contextual":
            assert len(offsets) > 0
            assert injected.readings["a"].isin(test["a"]).all()
            assert (injected.readings["a"] * test["a"])[injected.labels].max() < -0.3  # peaks and troughs are swapped
        case "drift":
            np.testing.assert_allclose(offsets["b"], np.linspace(0, 1, 800), atol=1e-9)


def test_only_strongly_correlated_variables_share_faults():
    assert find_correlated_variables(make_readings(0)) == {"a": ["b"], "b": ["a"], "c": [], "rain": [], "flat": []}


def test_injection_is_determined_by_its_seed():
    test = make_readings(0)
    readings = inject_anomalies(test, test, seed=1).readings
    assert readings.equals(inject_anomalies(test, test, seed=1).readings)
    assert not readings.equals(inject_anomalies(test, test, seed=2).readings)


def test_drop_is_not_injected_where_the_reading_already_drops_by_its_amplitude():
    test = pd.DataFrame({"x": np.arange(400) % 2}, pd.date_range("2025", periods=400, freq="30min"))
    injected = inject_anomalies(test, test, 0.5, modes=["drop"], cooldown=3)
    assert injected.labels.any()
    assert (injected.readings["x"][injected.labels] == -1).all()


def test_period_shorter_than_its_margins_gets_no_faults():
    injected = inject_anomalies(make_readings(0)[:100], make_readings(1))
    assert injected.causes.empty
    assert not injected.labels.any()


@pytest.mark.parametrize(("density", "expected"), [(0.02, 0.0164), (0.05, 0.0443), (0.1, 0.0786), (0.2, 0.1358)])
def test_faulty_fraction_is_near_table_7_on_a_record_as_long_as_p1(density, expected):
    case = load_case_with_the_length_of_p1()
    assert len(case.train) + len(case.test) == 12384
    fractions = [
        inject_anomalies(case.test, case.train, density, seed=seed).labels[72:].mean() for seed in range(42, 52)
    ]
    assert np.mean(fractions) == pytest.approx(expected, rel=0.2, abs=0.01)


def test_top_k_metrics_give_no_credit_for_ties_or_unscored_rows():
    labels = np.arange(100) >= 90
    assert compute_top_k_metrics(np.ones(100), labels) == pytest.approx({"AP": 0.1, "nAP": 0, "P@K": 0.1, "R@K": 0.1})
    assert compute_top_k_metrics(np.full(100, np.nan), labels)["R@K"] == 0
    assert np.isnan(list(compute_top_k_metrics(np.arange(100), np.zeros(100)).values())).all()


def test_point_adjustment_matches_a_case_worked_by_hand():
    adjusted = point_adjusted([1, 2, 5, 3, 9, np.nan, 4, 1], labels=[1, 1, 1, 0, 0, 1, 1, 0])
    assert list(adjusted) == [5, 5, 5, 3, 9, 4, 4, 1]


def test_complementarity_is_undefined_without_rule_alarms():
    metrics = compute_complementarity(pd.DataFrame({"score": [1.0, 2, 3], "source": ["", "", "model"]}))
    assert np.isnan([metrics["CI"], metrics["median percentile"], metrics["Cohen's d"]]).all()


def test_burstiness_is_defined_from_three_activations():
    assert np.isnan(compute_burstiness(pd.Series([0, 1, 1])))
    assert compute_burstiness(pd.Series([1, 1, 0, 0, 1])) == pytest.approx((1 - 2) / (1 + 2))  # intervals of 1 and 3
