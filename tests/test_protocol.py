"""LatAD's evaluation protocol, and the event metrics."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_curve

from ad_companion.evaluation.bootstrap import PairedScores, bootstrap_lead
from ad_companion.evaluation.difficulty import compute_subset_metrics, oracle_f1, split_by_difficulty
from ad_companion.evaluation.events import event_metrics, vus_pr
from ad_companion.evaluation.metrics import auroc
from ad_companion.studies.latad.preparation import evaluate_published_scores, summarize_by_subset
from ad_companion.studies.reporting.published import load_published_results
from ad_companion.studies.reporting.tables import to_markdown


def test_the_authors_scores_give_their_table_3_and_its_counts():
    results = evaluate_published_scores(download=False)
    if results.empty:
        pytest.skip("AD_COMPANION_DATA has no latad_scores")
    counts = results.groupby(["testbed", "subset"])["anomalies"].max()
    expected_counts = {"HAI": (652, 167), "SWaT": (182, 38), "WADI": (56, 19)}
    assert {name: (counts[name, "All"], counts[name, "Difficult"]) for name in expected_counts} == expected_counts
    table = summarize_by_subset(results, ["testbed", "method"], "AUROC", ["All", "Easy", "Difficult"])
    (claim,) = [claim for claim in load_published_results("latad").claims if claim.item == "table_03_their_scores"]
    assert len(claim.rows) == 21
    for row, expected in claim.rows.items():
        assert table.loc[tuple(row.split(" / ")), list(expected)].round(3).to_dict() == expected


def test_difficulty_subsets_match_a_hand_calculation():
    subsets = split_by_difficulty([1, 1, 1, 1, 0], [1, 0, 0, 0, 1], by_six=[0, 1, 0, 0, 0], by_linres=[0, 0, 1, 0, 0])
    indices = {name: list(np.flatnonzero(mask)) for name, mask in subsets.items()}
    assert indices == {
        "All": [0, 1, 2, 3],
        "Easy": [0],
        "Difficult": [1, 2, 3],
        "Six-statistic": [2, 3],
        "Double-hard": [1, 3],
    }
    assert list(compute_subset_metrics([9, 1, 5, 3, 3], subsets)["AUROC"]) == [2.5 / 4, 1, 1.5 / 3, 1.5 / 2, 0.5 / 2]


def test_an_empty_subset_is_undefined():
    labels = np.arange(50) < 5
    table = compute_subset_metrics(np.arange(50.0), split_by_difficulty(labels, labels))
    assert to_markdown(table).splitlines()[-1].replace(" ", "") == "|Difficult|0|undefined|undefined|"
    empty = bootstrap_lead([PairedScores(np.ones((1, 50)), np.ones((1, 50)), labels, labels & False)])
    assert empty["episodes"] == 0 and np.isnan([empty["AUROC lead"], empty["low"], empty["P(no lead)"]]).all()
    assert np.isnan(vus_pr(np.arange(50), labels & False, 5))


@given(seed=st.integers(0, 999), digits=st.integers(0, 3))
def test_the_oracle_is_the_best_point_of_scikit_learn_s_curve(seed, digits):
    rng = np.random.default_rng(seed)
    labels = np.arange(80) % 7 == 0
    scores = (labels + rng.normal(size=80)).round(digits)
    precision, recall, _ = precision_recall_curve(labels, scores)
    assert oracle_f1(scores, labels) == pytest.approx(
        np.max(2 * precision * recall / np.fmax(precision + recall, 1e-12))
    )


def test_bootstrap_interval_matches_a_naive_implementation():
    rng = np.random.default_rng(0)
    is_attack = np.arange(600) % 100 < 10
    first, second = (rng.normal(size=600) + is_attack * np.repeat(rng.normal(1, 1, 6), 100) for _ in range(2))
    episodes = np.flatnonzero(is_attack).reshape(6, 10)
    blocks = np.flatnonzero(~is_attack).reshape(-1, 3)
    leads = []
    for _ in range(600):
        sample = np.r_[rng.choice(episodes, 6).ravel(), rng.choice(blocks, len(blocks)).ravel()]
        leads.append(auroc(first[sample], is_attack[sample]) - auroc(second[sample], is_attack[sample]))
    actual = bootstrap_lead([PairedScores(first[None], second[None], is_attack, is_attack)])
    assert actual["AUROC lead sd"] == pytest.approx(np.std(leads), rel=0.1) and actual["episodes"] == 6
    assert [actual["low"], actual["high"]] == pytest.approx(np.quantile(leads, [0.025, 0.975]), abs=0.04)


def test_one_episode_gets_no_interval_but_many_cases_of_one_do():
    rng = np.random.default_rng(0)
    is_attack = np.arange(200) >= 150
    cases = [
        PairedScores(rng.normal(size=(1, 200)) + size * is_attack, rng.normal(size=(1, 200)), is_attack, is_attack)
        for size in (0, 0, 0, 9, 9, 9)
    ]
    assert np.isnan([bootstrap_lead(cases[:count])["low"] for count in (1, 3)]).all()
    assert bootstrap_lead(cases)["AUROC lead sd"] > 0.08


@pytest.mark.parametrize(
    ("seed", "buffer", "expected"), [(0, 0, 0.398265223623), (1, 9, 0.418664964217), (2, 40, 0.511212621222)]
)
def test_vus_pr_matches_the_reference_package(seed, buffer, expected):
    """The values are from `RangeAUC_volume_opt` of vus 0.0.6, on these inputs."""
    labels = np.zeros(900, int)
    for start, stop in (5, 30), (200, 201), (215, 260), (600, 700), (890, 897):
        labels[start:stop] = 1
    scores = (np.roll(labels, 4) + np.random.default_rng(seed).normal(size=900)).round(1)
    assert vus_pr(scores, labels, buffer) == pytest.approx(expected, abs=1e-10)


def test_uninformative_scores_get_chance_level_metrics():
    labels = (np.arange(5000) >= 2000) & (np.arange(5000) < 2500)
    assert vus_pr(np.random.default_rng(0).random(5000), labels, 24) < 0.13 > vus_pr(np.ones(5000), labels, 24)
    assert event_metrics(np.ones(5000), labels, pd.Timedelta("1h"))["normal rows in alarm"] == 1
    assert event_metrics(np.zeros(5000), labels, pd.Timedelta("1h"))["event recall"] == 0
