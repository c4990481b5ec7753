"""What every detector must do. Each test runs over the whole registry."""

import pickle
import random
import subprocess
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_sensor_readings
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ad_companion as adc
from ad_companion.detectors.registry import set_supported_params
from ad_companion.evaluation.contract import (
    CHECKS,
    RECORD,
    TEST,
    TRAIN,
    Subject,
    make_contract_detector,
    modify_test_rows,
)

pytestmark = pytest.mark.parametrize("name", adc.list_detectors())

# Requirements that a baseline cannot meet by its nature. Causality, alignment and leaks have no exceptions.
EXCEPTIONS = {
    ("iforest", "spike"): "its score stops growing at the edge of the training range, so one spike barely raises it",
    ("iforest", "pump"): "it never splits on a variable that was constant in training",
    ("pca", "old fault"): "the fault becomes a principal component, and the spike lies along it",
    ("kmeans", "old fault"): "the fault inflates the variable's scale, and a window's distance dilutes the spike",
    ("matrix_profile", "old fault"): "the fault inflates the variable's scale, and the others' profiles hide the spike",
    ("maxz", "old fault"): "the fault inflates its only scale estimate, and a window's mean dilutes the spike",
    # test_fidelity.py checks these three with criterion="reconstruction".
    ("anomaly_transformer", "spike"): "its softmax gives most rows almost no weight, whatever their errors",
    ("anomaly_transformer", "pump"): "its softmax gives most rows almost no weight, whatever their errors",
    ("anomaly_transformer", "ranking"): "at the official temperature, the softmax weight decides the ranking",
}
# Limits that a baseline meets only in a looser form.
RELAXED_LIMITS = {
    ("anomaly_transformer", "new alarms"): (0.05, "any change of a window can move the softmax weight to another row"),
    ("anomaly_transformer", "near an outage"): (6, "the weight moves likewise when a sensor stops reporting"),
    ("mtad_gat", "new alarms"): (0.08, "each forecast is made from all sensors, so a dead one worsens the rest"),
    ("gdn", "new alarms"): (0.08, "a sensor with an edge from the dead one is forecast from the others alone"),
    ("ecnu_gnn", "after a gap"): (3, "the first row has no past to be forecast from, and stays in a mean of three"),
    ("usad", "false alarms"): (0.15, "means over windows give its threshold few independent scores"),
}


def make_smoke_detector(name, **parameters):
    return set_supported_params(make_contract_detector(name), **parameters)


@cache
def get_subject(name):
    exemptions = [requirement for detector, requirement in EXCEPTIONS if detector == name]
    limits = {requirement: limit for (detector, requirement), (limit, _) in RELAXED_LIMITS.items() if detector == name}
    return Subject(make_smoke_detector(name), exemptions, limits)


def get_fitted(name):
    return get_subject(name).fitted


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def run_in_subprocess(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, cwd=Path(__file__).parent)


@pytest.mark.parametrize("check", CHECKS)
def test_the_checks_of_check_detector_pass(name, check):
    CHECKS[check](get_subject(name))


def test_scoring_does_not_change_the_saved_file(name, tmp_path):
    detector = get_fitted(name)
    detector.save(tmp_path / "before")
    detector.detect(TEST * 3 + 7)
    detector.save(tmp_path / "after")
    assert sorted((tmp_path / "before").read_bytes()) == sorted((tmp_path / "after").read_bytes())


def test_a_budget_may_be_stated_in_time_and_is_saved(name, tmp_path):
    detector = make_smoke_detector(name, threshold=adc.Budget(2, "day"), epochs=1).fit(TRAIN[:300])
    assert detector.threshold == adc.Budget(2, "day") and detector.calibration_.state.events_per_row == 1 / 720
    detector.save(tmp_path / "model")
    detections = adc.load_detector(tmp_path / "model").detect(TEST[:100])
    assert list(detections) == ["score", "threshold", "alarm", "confidence"]
    assert_close(detections["threshold"], detector.detect(TEST[:100])["threshold"])
    assert np.isfinite(detections["threshold"]).all()


def test_the_same_seed_or_a_saved_file_gives_the_same_scores_in_a_fresh_process(name, tmp_path):
    get_fitted(name).save(tmp_path / "model")
    code = """
import pickle, sys, numpy as np, ad_companion as adc
from test_contract import TEST, get_fitted
refitted = get_fitted(sys.argv[1]).score(TEST)
pickle.load = pickle.loads = pickle.Unpickler = None
np.save(sys.argv[2] + "/scores.npy", [refitted, adc.load_detector(sys.argv[2] + "/model").score(TEST)])
"""
    run_in_subprocess(code, name, tmp_path)
    for scores in np.load(tmp_path / "scores.npy"):
        assert_close(scores, get_fitted(name).score(TEST))


def test_short_frames_are_scored_or_raise_with_the_required_row_count(name):
    detector = get_fitted(name)
    needed = detector.warmup_ + 1
    for rows in {1, max(needed - 1, 1), needed, needed + 1}:
        if rows < needed:
            with pytest.raises(ValueError, match=f"needs {needed} rows"):
                detector.score(TEST[:rows])
        else:
            assert detector.score(TEST[:rows]).notna().sum() == rows - needed + 1
    with pytest.raises(ValueError, match=r"needs \d+ rows"):
        make_smoke_detector(name).fit(TRAIN[:3])


def test_defaults_work_on_300_rows_at_one_hertz(name):
    frame = make_sensor_readings(400, columns=3, step="1s")
    assert adc.make_detector(name).fit(frame[:300]).score(frame[300:], history=frame[:300]).notna().all()


def test_constant_readings_never_alarm(name):
    constant = RECORD * 0 + 5
    if name in ("iforest", "kmeans", "lof", "nearest", "pca"):
        with pytest.raises(ValueError, match="3 different"):
            make_smoke_detector(name).fit(constant[:300])
    else:
        assert not make_smoke_detector(name).fit(constant[:300]).detect(constant[300:400])["alarm"].any()


def test_times_with_and_without_a_zone_are_not_mixed(name):
    with pytest.raises(ValueError, match="time zone"):
        get_fitted(name).score(TEST.tz_localize("Asia/Tokyo"))


def test_separate_recordings_train_like_one_with_a_break(name):
    later = TRAIN[600:].set_axis(TRAIN.index[600:] + pd.Timedelta("1D"))
    assert_close(
        make_smoke_detector(name).fit([TRAIN[:600], TRAIN[600:]]).score(TEST),
        make_smoke_detector(name).fit(pd.concat([TRAIN[:600], later])).score(TEST),
    )


def test_columns_are_matched_by_name(name):
    detector = get_fitted(name)
    assert_close(detector.score(TEST[TEST.columns[::-1]]), detector.score(TEST))
    with pytest.raises(ValueError, match="s3"):
        detector.score(TEST.drop(columns="s3"))
    with pytest.warns(UserWarning, match="remark"):
        assert_close(detector.score(TEST.assign(remark="fine")), detector.score(TEST))


def test_arrays_and_single_columns_work(name):
    from_arrays = make_smoke_detector(name).fit(TRAIN.to_numpy())
    assert_close(from_arrays.score(TEST.to_numpy()), get_fitted(name).score(TEST))
    assert list(from_arrays.explain(TEST.to_numpy())) == [0, 1, 2, 3, 4]
    assert make_smoke_detector(name).fit(TRAIN["s0"]).score(TEST["s0"], history=TRAIN["s0"]).notna().all()


def test_another_rate_or_unsorted_timestamps_raise(name):
    for frame in TEST[::5], TEST.set_axis(pd.date_range("2025", periods=len(TEST), freq="s")):
        with pytest.raises(ValueError, match="Resample"):
            get_fitted(name).score(frame)
    for frame in TEST[::-1], pd.concat([TEST[:50], TEST[49:]]):
        with pytest.raises(ValueError, match="must increase"):
            get_fitted(name).score(frame)


def test_input_data_and_global_random_state_are_unchanged(name, tmp_path):
    train = TRAIN.copy()
    test = modify_test_rows([3], "s0", value=np.inf)
    original_test = test.copy()

    def get_random_states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002

    before = get_random_states()
    detector = make_smoke_detector(name).fit(train)
    detector.detect(test, history=train)
    detector.explain(test)
    detector.save(tmp_path / "model")
    adc.load_detector(tmp_path / "model").score(test)
    assert get_random_states() == before and train.equals(TRAIN) and test.equals(original_test)


def test_detector_follows_scikit_learn_conventions(name):
    copy = clone(get_fitted(name))
    assert copy.get_params() == get_fitted(name).get_params()
    with pytest.raises(NotFittedError):
        copy.score(TEST)
    copy.fit(TRAIN * 2).score(TEST)
    assert_close(copy.fit(TRAIN).score(TEST), get_fitted(name).score(TEST))  # no state remains from the first fit
    with pytest.raises(ValueError, match="rows"):
        copy.fit(TRAIN[:2])
    assert_close(copy.score(TEST), get_fitted(name).score(TEST))  # nor does a failed fit change it


def test_detector_works_in_a_pipeline_and_a_grid_search(name):
    train = TRAIN[:200].to_numpy()
    test = TEST[:100].to_numpy()
    pipeline = make_pipeline(StandardScaler(), make_smoke_detector(name, epochs=1)).fit(train)
    assert_close(pipeline.score(test, np.zeros(len(test))), pipeline[-1].score(pipeline[0].transform(test)))

    search = GridSearchCV(
        make_smoke_detector(name, epochs=1),
        {"max_gap": [5]},
        scoring=lambda detector, rows: -detector.score(rows).mean(),
        cv=[(np.arange(200), np.arange(200, 300))],
        refit=False,
        error_score="raise",
    )
    assert np.isfinite(search.fit(TRAIN[:300]).best_score_)


def test_detector_accepts_the_shared_parameters(name):
    parameters = {"threshold": "rare", "validation": 0.3, "max_gap": 3}
    assert clone(type(make_smoke_detector(name))(**parameters)).get_params().items() >= parameters.items()


def test_a_pickled_or_copied_detector_gives_the_same_scores(name):
    detector = get_fitted(name)
    expected = detector.score(TEST[:150])
    for copy in pickle.loads(pickle.dumps(detector)), deepcopy(detector):
        assert not [attribute for attribute in vars(copy) if attribute.startswith("_")]  # no cached network
        assert_close(copy.score(TEST[:150]), expected)


@pytest.mark.slow
def test_windows_are_not_copied(name):
    code = """
import sys
from ad_companion.studies.bench.timing import get_peak_megabytes
from test_contract import make_sensor_readings, make_smoke_detector
import_megabytes = get_peak_megabytes()  # hundreds more with a CUDA build of torch than with a CPU build
frame = make_sensor_readings(200_000, columns=50)
detector = make_smoke_detector(sys.argv[1], window=100, hidden=4, heads=1, epochs=1, stride=100, trees=2)
if sys.argv[1] == "sads":  # it trains one network for each output, in sequence
    detector.set_params(outputs=["s0", "s1"])
if "mask" in detector.get_params():  # these would take up to an hour, so most rows are left with nothing to score
    frame[frame.index.minute > 1] = None
assert detector.fit(frame).score(frame).notna()[200:].equals(frame["s0"].notna()[200:].rename("score"))
added_megabytes = get_peak_megabytes() - import_megabytes
assert added_megabytes < 1600, f"{added_megabytes} MB"  # a copy of the windows is 4 GB
"""
    run_in_subprocess(code, name)
