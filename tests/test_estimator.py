"""Detectors as scikit-learn estimators, and the parameters of a user's subclass."""

import pickle
from abc import ABC
from copy import deepcopy
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from user_classes import MedianDistance

import ad_companion as adc
from ad_companion.core.validation import Count
from ad_companion.detectors.adapter import Borrowed
from ad_companion.detectors.baselines.outliers import LOF
from ad_companion.detectors.baselines.spc import SPC

READINGS = make_sensor_readings(400)
TRAIN = READINGS[:300]
TEST = READINGS[300:]
SHARED_PARAMETERS = {"threshold": "mad", "validation": 0.4, "max_gap": 3}


class SmallSampleSPC(SPC):
    """Accepts the 10 to 15 rows that some estimator checks fit on."""

    def _get_min_row_count(self):
        return 5


def get_expected_failures(detector):
    failures = {
        "check_fit_score_takes_y": "the second parameter of score is named history",
        "check_fit1d": "a one-dimensional array is valid input: a single sensor",
        "check_dtype_object": "a non-numeric column raises ValueError, like all invalid input, not TypeError",
        "check_estimators_empty_data_messages": "the error counts rows and columns, not samples and features",
        "check_fit2d_1sample": "the error counts rows, not samples",
        "check_n_features_in_after_fitting": "the error counts columns, not features; most detectors also need 20 rows",
    }
    if not isinstance(detector, SmallSampleSPC):
        failures["check_fit2d_1feature"] = "the check fits on 10 rows, and the detector needs 20"
    return failures


@parametrize_with_checks(
    [SmallSampleSPC(), adc.make_detector("spc"), adc.make_detector("pca"), MedianDistance()],
    expected_failed_checks=get_expected_failures,
    xfail_strict=True,
)
def test_scikit_learn_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("rows", "message"), [(csr_array(TRAIN.to_numpy()), "Sparse input"), (TRAIN + 1j, "Complex data.*'s0'")]
)
def test_sparse_and_complex_input_is_rejected_in_scoring(rows, message):
    with pytest.raises(ValueError, match=message):
        SPC().fit(TRAIN).score(rows)


@pytest.mark.parametrize("columns", [["s0"], ["s0", "s1"]])
def test_pipeline_score_ignores_labels(columns):
    pipeline = make_pipeline(StandardScaler(), adc.make_detector("lof", window=3)).fit(TRAIN[columns])
    labels = np.arange(len(TEST)) % 2
    pd.testing.assert_series_equal(pipeline.score(TEST[columns], labels), pipeline.score(TEST[columns]))


def test_a_single_sensor_history_of_the_same_length_is_not_ignored():
    detector = adc.make_detector("lof", window=3).fit(TRAIN[["s0"]])
    assert detector.score(TEST[["s0"]], TRAIN["s0"][-len(TEST) :]).notna().all()


class PrivateStateDetector(MedianDistance):
    def _fit(self, record, split):
        super()._fit(record, split)
        self._gain = 2.0

    def _deviations(self, record):
        if not hasattr(self, "_cached_centres"):
            self._cached_centres = self.centres_
        return self._gain * (record.readings.to_numpy() - self._cached_centres) / self.limits_


def test_copies_keep_private_state_and_a_second_fit_discards_it():
    detector = PrivateStateDetector().fit(TRAIN + 100).fit(TRAIN)
    expected = 2 * MedianDistance().fit(TRAIN).score(TEST)
    for copy in detector, deepcopy(detector), pickle.loads(pickle.dumps(detector)):
        pd.testing.assert_series_equal(copy.score(TEST), expected)


@dataclass(repr=False, eq=False)
class DataclassDetector(MedianDistance):
    components: float = 0.95
    window: str = "hann"
    seed: int | None = None
    learning_rate: str = "adaptive"


class ConstructorDetector(MedianDistance):
    def __init__(self, components=0.95):
        self.components = components


class ForwardingDetector(MedianDistance, ABC):
    def __init__(self, components=0.95, threshold="sigma", **keywords):
        super().__init__(threshold=threshold, **keywords)
        self.components = components


USER_CLASSES = [MedianDistance, DataclassDetector, ConstructorDetector, ForwardingDetector]


@pytest.mark.parametrize("detector_class", [*USER_CLASSES, SPC, Borrowed])
def test_shared_parameters_take_effect(detector_class):
    detector = clone(detector_class(**SHARED_PARAMETERS))
    assert detector.get_params().items() >= SHARED_PARAMETERS.items()
    assert signature(detector_class).parameters.keys() >= SHARED_PARAMETERS.keys()

    held_out = detector.fit(TRAIN).score(TRAIN)[180:]
    mad_threshold = held_out.median() + 3 * 1.4826 * (held_out - held_out.median()).abs().median()
    assert detector.threshold_ == pytest.approx(max(mad_threshold, 1), rel=1e-4)


@pytest.mark.parametrize("detector_class", USER_CLASSES)
def test_a_user_detector_accepts_a_budget_and_saves_it(detector_class, tmp_path):
    READINGS.rename_axis("time").to_csv(tmp_path / "readings.csv")
    result = adc.detect(tmp_path / "readings.csv", method=detector_class(), budget="2/day")
    result.monitor.detector_.save(tmp_path / "model")
    assert clone(adc.load_detector(tmp_path / "model")).threshold == adc.Budget(2, "day")


@pytest.mark.parametrize("detector_class", USER_CLASSES)
def test_invalid_arguments_of_a_user_detector_are_rejected(detector_class):
    with pytest.raises(TypeError, match="treshold"):
        detector_class(treshold="mad")
    with pytest.raises(ValueError, match=r"validation.*1\.5"):
        detector_class(validation=1.5).fit(TRAIN)


def test_a_class_attribute_is_the_default_of_a_shared_parameter():
    class RobustDetector(MedianDistance):
        threshold = "mad"

    assert clone(RobustDetector()).threshold == "mad"


def test_only_inherited_parameters_of_a_built_in_detector_are_checked():
    @dataclass(repr=False, eq=False)
    class ProjectedLOF(LOF):
        components: float = 0.95

    assert ProjectedLOF().fit(TRAIN).score(TEST).notna().all()
    with pytest.raises(ValueError, match=r"neighbours=0\.5 is invalid.*integer"):
        ProjectedLOF(neighbours=0.5).fit(TRAIN)
    with pytest.raises(ValueError, match=r"components=0\.95 is invalid.*integer"):
        adc.make_detector("dagmm", components=0.95).fit(TRAIN)


@pytest.mark.parametrize(
    ("detector_class", "expected"),
    [
        (Borrowed, ["model", "options", "window", "threshold", "seed"]),
        (LOF, ["threshold", "validation", "seed", "window", "mask", "max_gap", "neighbours"]),
        (DataclassDetector, ["components", "window", "seed", "learning_rate"]),
    ],
)
def test_shared_parameters_do_not_change_the_positional_order(detector_class, expected):
    detector = detector_class(*expected)
    assert [getattr(detector, name) for name in expected] == expected


@pytest.mark.parametrize("name", ["spc", "auto", "user_detector"])
def test_a_format_1_file_gets_the_defaults_of_the_parameters_that_it_lacks(name):
    detector = clone(adc.load_detector(Path(__file__).parent / "fixtures" / "format_1" / f"{name}.adc"))
    assert detector.get_params().items() >= {"validation": 0.2, "max_gap": 10}.items()


def test_a_user_field_is_validated_only_if_it_has_a_constraint():
    @dataclass(repr=False, eq=False)
    class ConstrainedDetector(MedianDistance):
        window: Count = 3
        weights: Annotated[np.ndarray | None, "one for each column"] = None

    class UnresolvedAnnotationDetector(ConstrainedDetector):
        table_: ImportedOnlyForTypeChecking  # noqa: F821

    assert UnresolvedAnnotationDetector().fit(TRAIN).score(TEST).notna().all()
    with pytest.raises(ValueError, match="window=0 is invalid"):
        UnresolvedAnnotationDetector(window=0).fit(TRAIN)
