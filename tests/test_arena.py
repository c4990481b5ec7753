"""The arena's protocol, and its committed results."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from pyod.models.hbos import HBOS
from sklearn.metrics import average_precision_score, f1_score

import ad_companion as adc
from ad_companion.data.datasets.loading import Case
from ad_companion.detectors.adapter import Borrowed
from ad_companion.studies.arena.comparison import Arena, bootstrap_means, summarize_methods
from ad_companion.studies.arena.evaluation import fit_and_score
from ad_companion.studies.arena.memory import measure_peak_memory
from ad_companion.studies.arena.methods import evaluate_controls, make_evaluation_jobs, make_methods
from ad_companion.studies.arena.metrics import compute_case_metrics, resample_event_blocks, smooth_scores
from ad_companion.studies.arena.summary import (
    compare_across_datasets,
    compute_mean_ranks,
    get_average_precisions,
    load_arena_tables,
)
from ad_companion.studies.reporting.results import Run
from ad_companion.studies.reporting.tables import format_value

FIGURES_DIRECTORY = Path(__file__).parent.parent / "figures"


def make_faulty_case(start=300, stop=340):
    readings = make_sensor_readings(1200)
    test = readings[600:].copy()
    labels = pd.Series(False, test.index)
    labels.iloc[start:stop] = True
    test.loc[labels, "s1"] += 5 * readings["s1"].std()
    causes = pd.DataFrame({"start": [test.index[start]], "end": [test.index[stop - 1]], "variables": [["s1"]]})
    return Case("one", readings[:600], test, labels, causes)


def test_evaluation_job_does_not_depend_on_labels_or_causes():
    case = make_faulty_case()
    relabeled_case = replace(case, labels=~case.labels, causes=None)
    ((_, job),) = make_evaluation_jobs(adc.make_detector(), [case])
    ((_, relabeled_job),) = make_evaluation_jobs(adc.make_detector(), [relabeled_case])
    assert job.key is not None
    assert job.key == relabeled_job.key


def test_case_metrics_match_scikit_learn():
    case = make_faulty_case()
    result = fit_and_score(adc.make_detector(), case.train, [case.test])
    (detections,) = result.detections
    (metrics,) = compute_case_metrics(result, [case])
    assert metrics["AP"] == pytest.approx(average_precision_score(case.labels, detections["score"]))
    assert metrics["F1"] == pytest.approx(f1_score(case.labels, detections["alarm"]))
    assert metrics["hit rates"] == [1]
    assert metrics["delays"] == [0]
    assert metrics["counts"].sum() == 600


def test_controls_expose_late_faults_and_a_constant_cause():
    def compute_control_metrics(case):
        return {name: compute_case_metrics(result, [case])[0] for name, (result,) in evaluate_controls([case]).items()}

    late_fault = compute_control_metrics(make_faulty_case(400, 600))
    early_fault = compute_control_metrics(make_faulty_case(100, 200))
    assert late_fault["row number"]["AUROC"] == 1
    assert early_fault["row number"]["AUROC"] < 1
    assert late_fault["always alarming"]["AUROC"] == early_fault["always alarming"]["AUROC"] == 0.5
    assert early_fault["running maximum"]["recoveries"] == [np.inf]
    assert format_value(np.inf) == "inf"
    assert early_fault["fixed causes"]["hit rates"] == [1]
    assert early_fault["row number"]["hit rates"] == []


def test_smoothing_is_causal_and_invariant_to_affine_scaling():
    scores = pd.Series(np.random.default_rng(0).exponential(size=200))
    expected = smooth_scores(scores, scores[:50].to_numpy(), 0.3)[:100]
    rescaled = 7 * scores[:100] - 3
    np.testing.assert_allclose(smooth_scores(rescaled, rescaled[:50].to_numpy(), 0.3), expected)


def test_block_bootstrap_does_not_split_events():
    labels = np.repeat([0, 1, 0, 1, 0, 1, 0], [10, 3, 10, 5, 10, 7, 10]).astype(bool)
    faulty_row_counts = {labels[row_indices].sum() for row_indices in resample_event_blocks(labels, 200)}
    assert faulty_row_counts == {9, 11, 13, 15, 17, 19, 21}  # the sums of any three of 3, 5 and 7


def test_bootstrap_over_cases_matches_the_standard_error_of_the_mean():
    values = np.random.default_rng(0).normal(0.5, 0.1, 40)
    draws = bootstrap_means(pd.DataFrame({"seed": 0, "draws": [np.full((1, 3), value) for value in values]}))
    assert draws[:, 0].std() == pytest.approx(values.std() / 40**0.5, rel=0.1)


def test_arena_includes_a_custom_model_and_drops_one_that_rejects_the_data(tmp_path, capsys):
    arena = Arena(Run("arena", "test", "sim-ro", "smoke", 0, tmp_path))
    custom_methods = {"custom": Borrowed(HBOS()), "long window": adc.make_detector("latad", "smoke", window=5000)}
    table = summarize_methods(arena.evaluate_all(custom_methods))
    assert table["AP"]["custom"] > 0
    assert "long window" not in table.index
    assert "auto" in table.index
    assert "long window is left out: LatAD needs 5020 rows" in capsys.readouterr().out


def test_every_external_model_is_causal_and_seeded():
    case = make_faulty_case()
    for name, detector in make_methods("standard", "batadal").items():
        if isinstance(detector, Borrowed):
            prefix_scores = detector.fit(case.train[-200:]).score(case.test[:100])
            all_scores = detector.fit(case.train[-200:]).score(case.test)
            np.testing.assert_allclose(prefix_scores, all_scores[:100], rtol=1e-3, err_msg=name)


def test_committed_ranks_follow_from_the_committed_tables():
    average_precisions = get_average_precisions(load_arena_tables(FIGURES_DIRECTORY, "standings_data"))
    assert set(adc.list_detectors()) - set(average_precisions.index) <= {
        "kmeans",
        "matrix_profile",
    }  # see docs/arena.md
    assert average_precisions.shape[1] == 11
    ranks = compute_mean_ranks(average_precisions)
    committed_ranks = adc.load_result("arena", "table_10", "all")
    np.testing.assert_allclose(ranks["mean rank"], committed_ranks["mean rank"][ranks.index], rtol=1e-5)  # six digits


def test_paired_test_across_datasets_matches_a_case_worked_by_hand():
    leads = np.arange(1, 7) / 100
    average_precisions = pd.DataFrame(
        [np.full(6, 0.5), 0.5 - leads, 0.5 - leads * [-1, 1, 1, 1, 1, 1], 0.5 - leads * [np.nan, 1, 1, 1, 1, 1]],
        ["ours", "always behind", "once ahead", "once absent"],
    )
    average_precisions.loc["equal"] = 0.5
    table = compare_across_datasets(average_precisions, "ours", average_precisions.index[1:])
    assert table[["wins", "loses"]].to_numpy().tolist() == [[6, 0], [5, 1], [5, 0], [0, 0]]
    np.testing.assert_allclose(table["smallest lead"], [0.01, -0.01, 0.02, 0])
    # Of the equally likely sign patterns, 2 of 64, 4 of 64 and 2 of 32 are as extreme. Holm's factors begin 4, 3.
    np.testing.assert_allclose(table["p"], [4 * 2 / 64, 3 * 4 / 64, 3 * 4 / 64, 1])


def test_committed_plant_trials_give_sads_the_root_cause_accuracy_that_its_authors_published():
    accuracies = adc.load_result("arena", "table_09_outputs", "ro").loc["as published"]["top 1"]
    published = adc.load_result("sads_fads", "table_10", "ro").loc["as published"]["top 1 (paper)"]
    np.testing.assert_allclose(accuracies.xs("SADS, sigma", level="method")[published.index], published, atol=0.06)


@pytest.mark.parametrize(("limit", "expected"), [(1e-9, 1), ("null", 2)])
def test_only_fast_methods_get_further_seeds(limit, expected, tmp_path, monkeypatch):
    settings = f'[run.smoke]\nseeds = 2\n[arena.smoke]\nmethods = ["pca"]\nmax_repeated_fit_seconds = {limit}'
    (tmp_path / "settings.ini").write_text(settings)
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(tmp_path / "settings.ini"))
    table = summarize_methods(Arena(Run("arena", "test", "sim-ro", "smoke", 0, tmp_path)).evaluate_all({}))
    assert table["seeds"]["pca"] == expected
    assert table["effort"][["pca", "chance"]].tolist() == ["smoke", "control"]


def test_a_failed_memory_measurement_names_its_cause_and_keeps_the_others(tmp_path, capsys):
    arena = Arena(Run("arena", "test", "sim-ro", "smoke", 0, tmp_path))
    megabytes = arena.measure_memory({"broken": adc.make_detector("fads", outputs=["absent"])}, ["broken", "pca"])
    assert megabytes.index.tolist() == ["pca"]
    assert megabytes["pca"] > 10
    assert re.search(r"The memory of broken is left out: .*status 1\. .*'absent' has a role", capsys.readouterr().out)


def test_memory_is_measured_without_the_allocator_settings(monkeypatch):
    class Reporting(HBOS):
        def fit(self, points):
            raise ValueError(f"threshold={os.environ.get('MALLOC_TRIM_THRESHOLD_')}")

    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1073741824")
    case = make_faulty_case()
    with pytest.raises(ValueError, match="threshold=None"):
        measure_peak_memory(Borrowed(Reporting()), case.train, case.test)


@pytest.mark.slow
def test_peak_memory_counts_the_fit_and_not_the_calling_process():
    class Allocating(HBOS):
        def fit(self, points):
            assert np.ones(10**8).sum() > 0  # 800 MB
            return super().fit(points)

    case = make_faulty_case()
    caller_array = np.ones(2 * 10**8)
    small_peak, large_peak = (
        measure_peak_memory(Borrowed(model), case.train, case.test) for model in (HBOS(), Allocating())
    )
    assert small_peak < caller_array.nbytes / 1e6
    assert large_peak - small_peak == pytest.approx(800, abs=150)
