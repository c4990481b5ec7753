"""Every entry point gives the same scores and alarms, with one sensor at a sixth of the rate."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.site.schema import Site

pytestmark = pytest.mark.filterwarnings("ignore:FADS cannot monitor")
TRAINING_ROW_COUNT = 600


def make_readings():
    readings = make_sensor_readings(840, step="1h").round(4)
    readings.iloc[700:730, 3] += 2.5 * readings["s3"].std()
    readings.iloc[780, 0] += 3 * readings["s0"].std()
    return readings.assign(s3=readings["s3"][::6])


def assert_same_detections(actual, expected):
    np.testing.assert_allclose(actual["score"].astype(float), expected["score"], rtol=1e-4, atol=1e-6)
    assert list(actual["alarm"]) == list(expected["alarm"])


@pytest.mark.parametrize("name", adc.list_detectors())
def test_the_methods_of_a_detector_agree(name):
    readings = make_readings()
    train = readings[:TRAINING_ROW_COUNT]
    test = readings[TRAINING_ROW_COUNT:]
    detector = adc.make_detector(name, "smoke").fit(train)
    expected = detector.detect(test, history=train)
    detections, attributions = detector.detect_and_explain(test, history=train)
    assert expected["score"].notna().any()
    assert_same_detections(detections, expected)
    np.testing.assert_allclose(detector.score(test, history=train), expected["score"], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(detector.explain(test, history=train), attributions, atol=1e-4)


@pytest.mark.parametrize("name", ["auto", "pca", "spc"])
def test_a_detector_a_monitor_a_stream_and_the_command_agree(name, tmp_path):
    readings = make_readings()
    train = readings[:TRAINING_ROW_COUNT]
    test = readings[TRAINING_ROW_COUNT:]
    expected = adc.make_detector(name).fit(train).detect(test, history=train)
    assert expected["alarm"].any()

    monitor = adc.Monitor(Site(), name).fit(train)
    assert_same_detections(monitor.detect(test, history=train), expected)
    stream = monitor.stream(history=train)
    assert_same_detections(pd.concat([stream.push(test[row : row + 23]) for row in range(0, len(test), 23)]), expected)

    readings.to_csv(tmp_path / "plant.csv")
    options = ["--method", name, "--train", str(TRAINING_ROW_COUNT), "--out", str(tmp_path / "out")]
    assert main(["detect", str(tmp_path / "plant.csv"), *options]) == 0
    assert_same_detections(pd.read_csv(tmp_path / "out" / "scores.csv")[TRAINING_ROW_COUNT:], expected)
