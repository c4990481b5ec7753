"""A site, a detector and rules, from raw readings to fused alarms."""

from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from sklearn.frozen import FrozenEstimator

import ad_companion as adc
from ad_companion.data.site.schema import Site

pytestmark = pytest.mark.filterwarnings("ignore:.*(Only rules will monitor|too sparse)")
DATA = adc.load_dataset("sim-site", scale=0.45)
CASE = DATA.cases[0]
EARLIER = CASE.raw[: CASE.train.index[-1]]
LATER = CASE.raw[CASE.raw.index > CASE.train.index[-1]]


@cache
def fit_monitor(name="fads"):
    options = {"outputs": ["north crack", "vibration"]} if name == "sads" else {}
    return adc.Monitor(DATA.site, adc.make_detector(name, "smoke", **options)).fit(EARLIER)


@pytest.mark.parametrize("name", adc.list_detectors())
def test_any_detector_fuses_with_the_rules(name):
    detections = fit_monitor(name).detect(LATER, EARLIER)
    contributions = fit_monitor(name).explain(LATER, EARLIER)
    model_alarm = detections["score"] > detections["threshold"]
    rule_alarm = detections["rule_score"] >= 0.5
    assert detections.index.equals(CASE.test.index) and rule_alarm.any()
    assert detections["alarm"].equals(model_alarm | rule_alarm) and (detections["rules"] != "").equals(rule_alarm)
    assert detections["confidence"][detections["alarm"]].between(0.5, 1).all()
    assert detections["confidence"][~detections["alarm"]].isna().all()
    np.testing.assert_allclose(contributions.sum(axis=1), detections["alarm"])
    assert (detections["contributors"] != "").equals(detections["alarm"])


def test_each_simulated_fault_is_detected_and_attributed():
    detections = fit_monitor().detect(LATER, EARLIER)
    contributions = fit_monitor().explain(LATER, EARLIER)
    for fault in CASE.causes.itertuples():
        assert CASE.labels[fault.start] and detections["alarm"][fault.start]
        assert fault.variables[0] in contributions.loc[fault.start].nlargest(2).index


def test_chunks_with_history_equal_the_batch_even_when_split_inside_a_grid_cell():
    boundaries = [0, 500, 502, 1001, len(LATER)]
    chunks = [
        fit_monitor().detect(LATER[start:stop], pd.concat([EARLIER, LATER[:start]]))
        for start, stop in pairwise(boundaries)
    ]
    pd.testing.assert_frame_equal(
        pd.concat(chunks), fit_monitor().detect(CASE.raw)[CASE.test.index[0] :], check_freq=False
    )


def test_rules_use_physical_units_and_sensors_outside_the_model():
    rule = {"sensor": "new", "check": "level", "above": "50 °F"}
    site = Site(variables={"s0": {}, "new": {"unit": "°C", "steady": True}}, rules={"warm": rule})
    frame = make_sensor_readings(600)[["s0"]].assign(
        new=np.r_[np.full(500, np.nan), np.full(50, 9.9), np.full(50, 10.1)]
    )
    fitted = adc.Monitor(site, "spc").fit(frame[:400])
    detections = fitted.detect(frame[400:])
    assert fitted.detector_.columns_ == ["s0"] and list(detections["rules"] == "warm") == [False] * 150 + [True] * 50
    assert detections["contributors"][-50:].str.contains("new").all()


def test_an_empty_site_gives_the_scores_of_the_detector():
    frame = make_sensor_readings()
    detections = adc.Monitor(Site(), "fads").fit(frame[:800]).detect(frame[800:], frame[:800])
    np.testing.assert_allclose(detections["score"], adc.make_detector("fads").fit(frame[:800]).score(frame)[800:])
    assert set(detections["source"]) <= {"", "model"}


def test_a_frozen_detector_is_not_refitted():
    frame = make_sensor_readings()
    detector = adc.make_detector("spc").fit(frame[:100])
    detections = adc.Monitor(Site(), FrozenEstimator(detector)).fit(frame[:800]).detect(frame[800:])
    np.testing.assert_allclose(detections["score"], detector.score(frame[800:]))
    with pytest.raises(ValueError, match=r"reads \['s3'\]"):
        adc.Monitor(Site(), FrozenEstimator(detector)).fit(frame.drop(columns="s3"))


def test_site_roles_cycles_and_physics_fill_unset_parameters():
    plant = adc.load_dataset("sim-ro", scale=0.25)
    fitted = adc.Monitor(plant.site, "fads").fit(plant.cases[0].train).detector_
    assert fitted.outputs_ == plant.site.with_role("output") and fitted.cycles == plant.site.cycles and fitted.physics
    explicit = adc.Monitor(plant.site, adc.make_detector("fads", outputs=["Recovery"])).fit(plant.cases[0].train)
    assert explicit.detector_.outputs_ == ["Recovery"]


@pytest.mark.parametrize("failure", [np.nan, 7.0])
def test_a_history_that_starts_inside_an_outage_gives_the_same_detections(failure):
    frame = make_sensor_readings(3000, step="30min")
    frame.iloc[1500:2000, 0] = failure
    fitted = adc.Monitor(Site(preprocessing={"recovery": "1 d"}), "spc").fit(frame[:1000])
    expected = fitted.detect(frame)[1990:]
    chunk = fitted.detect(frame[1990:], history=frame[1790:1990])
    assert chunk.equals(expected) and (expected["masked"] == "s0").sum() == (48 if np.isnan(failure) else 10)


def test_a_pump_that_trips_alarms_and_a_daily_sensor_does_not():
    frame = make_sensor_readings(3000, step="30min").assign(pump=np.r_[np.ones(2900), np.zeros(100)])
    frame["s0"] = frame["s0"][::48]
    detections = adc.Monitor(Site(), "fads").fit(frame[:1500]).detect(frame)
    assert detections["alarm"].iloc[2900] and detections["alarm"][1536::48].mean() < 0.1


def test_a_variable_that_is_relocated_after_training_warns():
    with pytest.warns(UserWarning, match=r"Only rules will monitor \['s0 #2'\]"):
        adc.Monitor(Site(variables={"s0": {"moved": ["2030-01-01"]}}), "spc").fit(make_sensor_readings())


def test_an_outage_of_all_sensors_does_not_alarm():
    outage = LATER.index[300:900]
    detections = fit_monitor().detect(LATER.drop(outage), EARLIER)
    assert not detections["alarm"][outage[0] + pd.Timedelta("7h") : outage[-1]].any()


def test_an_event_rule_outside_training_warns_and_invalid_calls_raise():
    with pytest.warns(UserWarning, match="Like the storm"):
        adc.Monitor("sim-site", "spc").fit(EARLIER[:"2025-11-01"])
    with pytest.raises(ValueError, match="no column 'tilt'"):
        fit_monitor().detect(LATER.drop(columns="tilt"))
    with pytest.raises(ValueError, match="history must end before"):
        fit_monitor().detect(EARLIER, LATER)
