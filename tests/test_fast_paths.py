"""Optimized routines against direct implementations of their definitions."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch.nn.functional import gelu, pad

import ad_companion as adc
from ad_companion.core.arrays import compute_quantiles, find_valid_window_starts, group_by_missing_pattern
from ad_companion.data.features.scaling import compute_mean_and_std
from ad_companion.data.grid import compute_expanding_median
from ad_companion.data.readers import tables
from ad_companion.detectors.baselines.anomaly_transformer import (
    compute_association_discrepancy,
    compute_prior_association,
    compute_series_association,
)
from ad_companion.detectors.baselines.timesnet import TimesBlock, find_dominant_periods
from ad_companion.detectors.neural.training import use_seed
from ad_companion.detectors.pointwise import find_unique_rows
from ad_companion.detectors.window_statistics import compute_median_counts, compute_window_means
from ad_companion.evaluation.metrics import point_adjusted, ranking_metrics

TIED_VALUES = st.sampled_from([-np.inf, -2.5, -0.0, 0.0, 1e-300, 1.0, 3.0])
MISSING_MASKS = arrays(bool, (20, 11))
NUMERIC_CELLS = ["1.5", "-2", " 3.25", "4.5 ", "+7", "1e3"]
IRREGULAR_CELLS = ["", "Bad", "NA", "None", "inf", '"8.5"', "1,5", "0x1F", "True", "1_0"]
CSV_ROWS = st.lists(st.sampled_from(NUMERIC_CELLS + IRREGULAR_CELLS), min_size=1, max_size=2)


@given(arrays(float, 30, elements=TIED_VALUES | st.just(np.nan)), arrays(bool, 30))
def test_ranking_metrics_and_point_adjustment_match_scikit_learn_and_pandas(scores, labels):
    labels[:2] = True, False
    finite_scores = np.nan_to_num(scores, nan=-9, neginf=-9)
    metrics = ranking_metrics(scores, labels)
    assert metrics["AP"] == pytest.approx(average_precision_score(labels, finite_scores))
    assert metrics["AUROC"] == pytest.approx(roc_auc_score(labels, finite_scores))
    event_maxima = pd.Series(scores).where(labels).groupby(np.cumsum(~labels)).transform("max")
    np.testing.assert_array_equal(point_adjusted(scores, labels), np.where(labels, event_maxima, scores))


@given(st.lists(st.integers(1, 9) | st.integers(1, 5000), max_size=40), st.integers(0, 40))
def test_expanding_median_matches_numpy(intervals, split):
    expected = [np.median(intervals[: index + 1]) for index in range(len(intervals))]
    counts = Counter()
    medians = [compute_expanding_median(part, counts) for part in np.split(np.array(intervals, int), [split])]
    assert np.concatenate(medians).tolist() == expected


@given(arrays(float, (25, 3), elements=TIED_VALUES))
def test_unique_rows_match_numpy(points):
    assert np.array_equal(find_unique_rows(np.asfortranarray(points)), np.unique(points, axis=0))


@given(arrays(float, st.integers(1, 30), elements=st.floats(-1e6, 1e6)), st.floats(0, 1))
def test_quantiles_match_numpy(values, probability):
    assert compute_quantiles(values, probability) == pytest.approx(np.quantile(values, probability), abs=1e-6)


@given(MISSING_MASKS, st.integers(1, 20))
def test_window_means_and_median_counts_match_pandas(is_missing, window):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=is_missing.shape)).mask(is_missing)
    end_rows = np.arange(window - 1, len(frame), 2)
    means, counts = compute_window_means(frame.to_numpy().T.copy(), end_rows, window)
    rolling = frame.rolling(window, min_periods=0)
    expected_counts = rolling.count().iloc[end_rows]
    np.testing.assert_allclose(means.T, rolling.mean().iloc[end_rows], atol=1e-12)
    np.testing.assert_array_equal(counts.T, expected_counts)
    assert compute_median_counts(counts.T).tolist() == expected_counts.replace(0, np.nan).median().fillna(1).tolist()


@pytest.mark.parametrize("window", [1, 3, 120])
@pytest.mark.parametrize("name", ["pca", "nearest"])
def test_distance_detectors_match_scikit_learn_across_batches_and_breaks(name, window):
    readings = make_sensor_readings(6000, 12)
    train = readings[:700]
    test = readings[700:].drop(readings.index[3000:3050]) if window > 1 else readings
    z_scores = (readings - train.mean()) / train.std()

    def make_points(values):
        return sliding_window_view(values, window, axis=0).reshape(len(values) - window + 1, -1)

    training_points = make_points(z_scores[:560])
    parts = [z_scores[700:3000], z_scores[3050:]] if window > 1 else [z_scores]
    points = np.vstack([make_points(part) for part in parts])
    if name == "pca":
        pca = PCA(0.95).fit(training_points)
        expected = np.linalg.norm(points - pca.inverse_transform(pca.transform(points)), axis=1)
    else:
        expected = NearestNeighbors(n_neighbors=1).fit(training_points).kneighbors(points)[0][:, 0]
    scores = adc.make_detector(name, window=window).fit(train).score(test)
    np.testing.assert_allclose(scores.dropna(), expected, atol=1e-5)


def test_maxz_matches_pandas_across_chunks():
    readings = make_sensor_readings(7000, 3)
    means = readings.rolling(12).mean()
    expected = ((means - means[:1000].mean()) / means[:1000].std()).abs().max(axis=1)
    np.testing.assert_allclose(adc.make_detector("maxz", window=12).fit(readings[:1000]).score(readings), expected)


@given(MISSING_MASKS)
def test_missing_pattern_groups_partition_the_incomplete_rows(is_missing):
    groups = list(group_by_missing_pattern(is_missing))
    grouped_indices = sorted(index for row_indices, _ in groups for index in row_indices)
    assert grouped_indices == np.flatnonzero(is_missing.any(axis=1)).tolist()
    assert all((is_missing[row_indices] == pattern).all() for row_indices, pattern in groups)
    assert len({pattern.tobytes() for _, pattern in groups}) == len(groups)


@given(arrays(bool, 20), st.integers(1, 25))
def test_valid_window_starts_match_a_direct_count(is_valid, length):
    expected = [is_valid[start : start + length].sum() == length for start in range(20)]
    assert find_valid_window_starts(length, is_valid).tolist() == expected


@given(MISSING_MASKS)
def test_mean_and_std_match_pandas(is_missing):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=is_missing.shape)).mask(is_missing)
    np.testing.assert_allclose(compute_mean_and_std(frame.to_numpy()), [frame.mean(), frame.std()])


@given(st.lists(CSV_ROWS, max_size=3), st.sampled_from([20, 1050]))
@pytest.mark.filterwarnings("ignore")
def test_a_regular_body_reads_as_it_does_line_by_line(tmp_path_factory, inserted_rows, position):
    csv_rows = [[f"{index}.25", str(index * 7 % 5)] for index in range(1100)]
    csv_rows[position:position] = inserted_rows
    times = pd.date_range("2025", periods=len(csv_rows), freq="min")
    lines = [f"{time};{';'.join(cells)}\n" for time, cells in zip(times, csv_rows, strict=True)]
    path = tmp_path_factory.mktemp("cells") / "a.csv"
    path.write_text("time;a;b\n" + "".join(lines))

    def read_table_or_error():
        try:
            return adc.read_sensors(path).to_csv()
        except ValueError as error:
            return str(error)

    fast_result = read_table_or_error()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_read_regular_body", lambda *_: None)
        assert fast_result == read_table_or_error()


def test_times_block_matches_its_equation_for_each_window():
    with use_seed(0):
        block = TimesBlock(4, period_count=3)
        windows = torch.randn(5, 14, 4)
    periods, amplitudes = find_dominant_periods(windows, 3)
    expected = windows.clone()
    for window_index, period_index in np.ndindex(5, 3):
        period = int(periods[window_index, period_index])
        folded = pad(windows[window_index].T, (0, -14 % period)).reshape(1, 4, -1, period)
        folded = gelu(sum(branch(folded) for branch in block.first_inception.branches) / 3)
        folded = sum(branch(folded) for branch in block.second_inception.branches) / 3
        weight = amplitudes[window_index].softmax(0)[period_index]
        expected[window_index] += weight * folded.reshape(4, -1).T[:14]
    torch.testing.assert_close(block(windows), block.norm(expected))


@pytest.mark.parametrize("step_count", [5, 20], ids=["torch", "kernel"])
def test_minimax_loss_has_the_gradient_of_its_two_phases(step_count):
    detector = adc.make_detector("anomaly_transformer", "smoke")
    with use_seed(0):
        batch = torch.randn(3, step_count, 2)
        network = detector._build_network(2)
    ((parameters, compute_loss),) = detector._training_objectives(network)
    reconstruction, _ = network(batch)
    queries, keys, _, prior_std = network.layers[0].project(network.embedding(batch))
    prior = compute_prior_association(prior_std)
    series = compute_series_association(queries, keys)
    minimized = compute_association_discrepancy(prior, series.detach())
    maximized = compute_association_discrepancy(prior.detach(), series)
    expected_loss = 2 * (batch - reconstruction).square().mean() + 3 * (minimized - maximized).mean()
    gradients = torch.autograd.grad(compute_loss(batch, 1), parameters)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected_loss, parameters))
