"""The threshold for a budget of false events."""

from copy import deepcopy
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from conftest import load_real_dataset, make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import ad_companion as adc
from ad_companion.alarms.budget import (
    Budget,
    compute_block_maxima,
    estimate_threshold_offset,
    get_default_period,
    parse_budget,
)
from ad_companion.alarms.events import group_alarms
from ad_companion.studies.arena.trials import count_false_alarms, split_fault_free_rows


def simulate_scores(row_count, autocorrelation=0.8, seed=0):
    noise = np.random.default_rng(seed).normal(size=row_count)
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise) ** 2


def test_offsets_match_a_hand_calculation():
    maxima = np.arange(101.0)  # the median is 50, and a fraction q lies above 100 - 100 q
    assert estimate_threshold_offset(maxima, 0.2) == pytest.approx(30)
    assert estimate_threshold_offset(maxima, 0.05) == pytest.approx(45)
    # A quarter of the smallest observed fraction doubles the offset.
    assert estimate_threshold_offset(maxima, 3 / 404) == pytest.approx(2 * (50 - 300 / 101))
    # With faults in training, the offset is extrapolated from the fraction 0.1.
    assert estimate_threshold_offset(np.r_[maxima[:96], [1e9] * 5], 0.025) == pytest.approx(2 * 40)


@given(st.lists(st.floats(0, 10), min_size=1, max_size=200), st.floats(0, 10))
def test_events_never_outnumber_the_blocks_above_the_threshold(scores, threshold):
    assert len(group_alarms(np.array(scores) > threshold)) <= (compute_block_maxima(scores) > threshold).sum()


@pytest.mark.parametrize("autocorrelation", [0, 0.9, 0.99])
@pytest.mark.parametrize("drift", ["none", "location", "scale", "periodic"])
def test_budget_is_met_on_autocorrelated_and_drifting_scores(autocorrelation, drift):
    stationary = simulate_scores(30_000, autocorrelation, seed=1)
    time = np.linspace(0, 1, 30_000)
    scores = {
        "none": stationary,
        "location": stationary + 30 * time,
        "scale": stationary * (1 + 9 * time),
        "periodic": stationary * 4 ** np.sin(12 * time),
    }[drift]
    alarms = scores > Budget(1, 500).fit(simulate_scores(3000, autocorrelation)).update(scores)
    assert len(group_alarms(alarms)) <= 1.5 * 60 and alarms.mean() < 0.05


@given(st.lists(st.integers(0, 3000), max_size=5))
def test_chunking_and_unscored_rows_change_no_threshold(boundaries):
    scores = simulate_scores(3000, seed=1) * np.linspace(1, 5, 3000)
    expected = Budget(1, 100).fit(simulate_scores(500)).update(scores)
    state = Budget(1, 100).fit(simulate_scores(500))
    intervals = pairwise([0, *sorted(boundaries), 3000])
    chunks = [state.update(np.r_[scores[start:stop], np.nan])[:-1] for start, stop in intervals]
    assert np.array_equal(np.concatenate(chunks), expected)


def test_a_threshold_does_not_depend_on_its_own_score():
    scores = simulate_scores(2000, seed=1)
    expected = Budget(1, 100).fit(simulate_scores(500)).update(scores)
    scores[1000:] += 1e6
    assert np.array_equal(Budget(1, 100).fit(simulate_scores(500)).update(scores)[:1001], expected[:1001])


def test_repeated_faults_keep_alarming():
    scores = simulate_scores(10_000, seed=1)
    scores[::100] = 60
    assert (scores > Budget(1, 1000).fit(simulate_scores(5000)).update(scores))[::100].all()


def test_threshold_resets_when_a_long_fault_ends():
    scores = simulate_scores(4000, seed=1)
    scores[500:2500] = 100 + 5 * scores[500:2500]
    scores[2700:2750] = 40
    alarms = scores > Budget(1, 1000).fit(simulate_scores(5000)).update(scores)
    assert not alarms[2000:2500].any() and alarms[2700:2750].all()


def test_periods_are_converted_to_rows():
    hour = pd.Timedelta("1h")
    texts = {"1/week": Budget(1, 168), "2 per 30 days": Budget(2, 720), " 0.5 a day": Budget(0.5, 24)}
    for text, budget in texts.items():
        assert parse_budget(text).convert_to_rows(hour / 4) == Budget(budget.events, 4 * budget.per)
    assert parse_budget("1/500 rows") == Budget(1, 500)
    steps = [None, hour / 3.6e6, hour / 3.6e5, hour / 3600, hour / 60, hour / 2, hour, 24 * hour]
    assert list(map(get_default_period, steps)) == [500, "second", "minute", "hour", "day", "week", "30 days", 500]


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda: Budget("week"), "events must be a number"),
        (lambda: Budget(0, "week"), "above 0"),
        (lambda: Budget(1, -5), "number of rows"),
        (lambda: Budget(1, "0 days"), "per must be"),
        (lambda: Budget(1, "metre"), "not a duration"),
        (lambda: adc.make_detector(threshold=Budget(1, "day")).fit(make_sensor_readings().to_numpy()), "no timestamps"),
        (
            lambda: adc.make_detector(threshold=Budget(10, "hour")).fit(make_sensor_readings()),
            "per 6 rows; the maximum rate",
        ),
    ],
)
def test_an_invalid_budget_raises_with_the_reason(make_invalid, message):
    with pytest.raises(ValueError, match=message):
        make_invalid()


@pytest.mark.parametrize("name", ["batadal", "tep-clean", "skab-clean"])
def test_real_clean_rows_stay_within_twice_the_budget(name):
    table = count_false_alarms(adc.make_detector(), *split_fault_free_rows(load_real_dataset(name).cases[0]), [20, 25])
    assert len(table) == 2 and table["events / budget"].between(0.2, 2).all()


def test_bounded_adaptation_keeps_a_slowly_growing_fault_in_alarm():
    rng = np.random.default_rng(0)
    state = Budget(1, 1000).fit(rng.chisquare(3, 4000))
    scores = rng.chisquare(3, 12_000) + np.linspace(0, 80, 12_000)
    assert (scores > deepcopy(state).update(scores))[8000:].mean() < 0.01
    state.max_adaptation = 0.5
    assert (scores > state.update(scores))[8000:].all()


def test_extrapolation_beyond_ten_times_the_calibration_rows_is_capped_with_a_warning():
    scores = np.random.default_rng(0).chisquare(3, 420)
    with pytest.warns(UserWarning, match="420 calibration rows.*604,800 rows.*one per 4,200 rows"):
        threshold = Budget(1, 604_800)(scores)
    assert threshold == pytest.approx(Budget(1, 4200)(scores))
