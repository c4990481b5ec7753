"""Property-based tests of the data and evaluation functions."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from ad_companion.alarms.static import compute_quantile_threshold, compute_sigma_threshold
from ad_companion.core.arrays import find_runs, get_sliding_windows
from ad_companion.data.cycles import CycleRule, segment_cycles
from ad_companion.data.features.lagged import Feature, compute_feature_table
from ad_companion.data.preprocessing.listwise import delete_listwise
from ad_companion.data.record import make_record
from ad_companion.data.sim_ro import simulate_ro
from ad_companion.evaluation.injection import (
    FAULT_LENGTH,
    PATTERNS,
    get_injected_indices,
    inject_fault,
    sample_fault_starts,
)
from ad_companion.evaluation.metrics import alarm_metrics, evaluate_cases, ranking_metrics

float_arrays = arrays(float, st.integers(5, 60), elements=st.integers(-20, 20).map(float))


@given(float_arrays, st.integers(1, 5))
def test_sliding_windows_are_views_of_consecutive_rows(values, length):
    table = np.column_stack([values, -values])
    expected = [table[start : start + length] for start in range(len(table) - length + 1)]
    for view in get_sliding_windows(table, length), get_sliding_windows(torch.from_numpy(table), length).numpy():
        assert np.array_equal(view, expected)
        assert np.shares_memory(view, table)


@given(arrays(bool, st.integers(1, 30)))
def test_runs_match_scipy_connected_components(mask):
    components, _ = ndimage.label(mask)
    assert find_runs(mask) == [run for (run,) in ndimage.find_objects(components)]


@given(st.lists(st.sampled_from([1, 1, 1, 2, 10, 11, 500]), min_size=3, max_size=40), st.integers(1, 3))
def test_lagged_feature_is_nan_exactly_where_it_spans_a_break(intervals, lag):
    minutes = np.cumsum(intervals)
    frame = pd.DataFrame({"x": minutes.astype(float)}, pd.to_datetime(minutes, unit="m"))
    lagged = compute_feature_table(make_record([frame], pd.Timedelta("1min")), [Feature(("x",), lag)]).iloc[:, 0]
    for row in range(len(frame)):
        if row >= lag and max(intervals[row - lag + 1 : row + 1]) <= 10:
            assert lagged[row] == minutes[row - lag]
        else:
            assert np.isnan(lagged[row])


@given(float_arrays, st.integers(1, 5))
def test_cycles_have_the_minimum_length_and_contain_no_jump(values, min_length):
    frame = pd.DataFrame({"x": values})
    rule = CycleRule("x", 7, min_length)
    cycles = segment_cycles(frame, rule)
    for _, cycle in frame[cycles["cycle"] >= 0].groupby(cycles["cycle"]):
        assert len(cycle) >= min_length
        assert not (cycle["x"].diff().abs() > 7).any()
    assert list(rule.compute_cycle_time(make_record([frame[:3]]))) == list(cycles["rows_since_start"][:3])


@given(float_arrays)
def test_listwise_deletion_partitions_the_rows(values):
    frame = pd.DataFrame({"x": np.r_[values, 0], "y": np.r_[np.where(values == 3, np.nan, 1), 1]})
    remaining, removed = delete_listwise(frame, {"x": (-10, 10)})
    assert sorted([*remaining.index, *removed.index]) == list(frame.index)
    assert list(remaining["x"]) == [value for value in frame["x"] if abs(value) <= 10 and value != 3]


@given(float_arrays, st.floats(0.01, 100), st.floats(-100, 100))
def test_thresholds_are_affine_equivariant_and_ignore_nan(scores, scale, shift):
    transformed_scores = np.r_[scores * scale + shift, np.nan]
    for compute_threshold in compute_sigma_threshold, compute_quantile_threshold:
        expected = compute_threshold(scores) * scale + shift
        assert compute_threshold(transformed_scores) == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.integers(0, 299), max_size=30), st.integers(0, 30), st.sampled_from(list(PATTERNS)))
def test_injected_faults_use_only_usable_rows_and_never_overlap(unusable_rows, fault_count, pattern):
    is_usable = ~np.isin(np.arange(300), unusable_rows)
    starts = sample_fault_starts(is_usable, fault_count)
    assert len(starts) <= fault_count
    assert (np.diff(starts) > FAULT_LENGTH + 2).all()
    for start in starts:
        assert start >= 1
        assert is_usable[start - 1 : start + FAULT_LENGTH + 1].sum() == FAULT_LENGTH + 2

    frame = pd.DataFrame({"x": np.zeros(300), "y": 1.0})
    faulty = inject_fault(frame, "x", starts, pattern, 2.0)
    assert set(np.flatnonzero(faulty["x"])) <= set(get_injected_indices(starts, pattern).ravel())
    assert (faulty["x"] == 2).sum() >= len(starts)
    assert (faulty["y"] == 1).all()
    assert not frame["x"].any()


@given(float_arrays)
def test_auroc_is_the_fraction_of_correctly_ordered_pairs(scores):
    labels = np.arange(len(scores)) % 3 == 0
    differences = scores[labels][:, None] - scores[~labels]
    auroc = ranking_metrics(scores, labels)["AUROC"]
    assert auroc == pytest.approx(np.mean((differences > 0) + 0.5 * (differences == 0)))
    assert auroc == pytest.approx(roc_auc_score(labels, scores))


def test_uninformative_scores_reach_only_chance_level():
    labels = np.arange(5000) >= 4500
    for scores in np.random.default_rng(0).random(5000), np.ones(5000), np.full(5000, np.nan):
        metrics = ranking_metrics(scores, labels) | alarm_metrics(scores > 0.9, labels)
        assert abs(metrics["AP"] - 0.1) < 0.02
        assert abs(metrics["AUROC"] - 0.5) < 0.03
        assert metrics["F1"] < 0.2


def test_case_without_faults_has_nan_metrics_and_is_excluded_from_the_mean():
    detections = pd.DataFrame({"score": [0.0, 1.0], "alarm": [False, True]})
    table = evaluate_cases({"faulty": (detections, pd.Series([0, 1])), "healthy": (detections, pd.Series([0, 0]))})
    assert table.loc["healthy", ["AP", "AUROC", "F1"]].isna().all()
    assert table.loc["mean over cases", "AP"] == 1


@given(st.integers(0, 1000), st.sampled_from(["1h", "5min", "1s"]), st.integers(1, 3))
def test_ro_simulator_is_seeded_and_faults_change_only_labeled_rows(seed, step, train_count):
    faulty = simulate_ro(400, step, seed, faults=5, trains=train_count)
    healthy = simulate_ro(400, step, seed, faults=0, trains=train_count)
    assert faulty.readings.shape == (400, 11 * train_count)
    assert (faulty.readings > 0).all(axis=None)
    assert (faulty.readings != healthy.readings).any(axis=1).equals(faulty.labels.rename(None))
    assert not faulty.labels[:280].any()
    for fault in faulty.causes.itertuples():
        assert faulty.readings.loc[fault.end, fault.variables[0]] != healthy.readings.loc[fault.end, fault.variables[0]]
