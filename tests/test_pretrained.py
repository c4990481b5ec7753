"""Chronos-Bolt. Only the slow test needs the extra and the network; the others replace its library with a fake."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_sensor_readings

import ad_companion as adc

READINGS = make_sensor_readings(260, columns=2)
TRAIN = READINGS[:200]
TEST = READINGS[200:]


class MeanPipeline:
    """Has the interface of `ChronosBoltPipeline`, and forecasts the mean of the context."""

    quantiles = [0.1, 0.5, 0.9]

    @classmethod
    def from_pretrained(cls, checkpoint, **options):
        return cls()

    def predict(self, contexts, prediction_length):
        return contexts.nanmean(dim=1)[:, None, None] + torch.tensor([-1, 0, 1])[:, None]


@pytest.fixture
def fake_library(monkeypatch):
    module = SimpleNamespace(__spec__=ModuleSpec("chronos", None), ChronosBoltPipeline=MeanPipeline)
    monkeypatch.setitem(sys.modules, "chronos", module)


def test_missing_extra_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    assert "chronos_bolt" not in adc.list_detectors()
    with pytest.raises(ValueError, match=r"ad_companion\[pretrained\]"):
        adc.make_detector("chronos_bolt")


@pytest.mark.usefixtures("fake_library")
def test_score_is_the_scaled_error_of_a_forecast_from_earlier_rows():
    readings = READINGS.copy()
    readings.iloc[210:214, 0] = np.nan
    errors = readings - readings.rolling(24, min_periods=16).mean().shift()
    expected = (errors / errors[:200].pow(2).mean().pow(0.5)).abs().max(axis=1)
    detector = adc.make_detector("chronos_bolt", window=24).fit(TRAIN)
    np.testing.assert_allclose(detector.score(readings), expected, atol=1e-5)


@pytest.mark.usefixtures("fake_library")
def test_saved_detector_reads_no_context_across_a_break(tmp_path, monkeypatch):
    adc.make_detector("chronos_bolt").fit(TRAIN).save(tmp_path / "model")
    later = TEST.set_axis(TEST.index + pd.Timedelta("1D"))
    detector = adc.load_detector(tmp_path / "model")
    pd.testing.assert_series_equal(detector.score(later, history=TRAIN), detector.score(later))
    monkeypatch.setitem(sys.modules, "chronos", None)
    with pytest.raises(ValueError, match=r"ad_companion\[pretrained\]"):
        adc.load_detector(tmp_path / "model").score(TEST)


@pytest.mark.slow
def test_real_model_detects_a_spike_on_its_own_row():
    pytest.importorskip("chronos")
    detector = adc.make_detector("chronos_bolt", window=32).fit(TRAIN)
    spiked = TEST.copy()
    spiked.iloc[30, 1] -= 10 * TRAIN["s1"].std()
    detections, attributions = detector.detect_and_explain(spiked, history=TRAIN)
    np.testing.assert_allclose(detections["score"][:30], detector.score(READINGS)[200:230], atol=1e-4)
    assert detections["alarm"].iloc[30] and detections["alarm"][:30].mean() < 0.1
    assert attributions["s1"].iloc[30] < -0.9
