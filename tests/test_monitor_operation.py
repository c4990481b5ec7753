"""A monitor in service: saved, streamed, merged into events, and recalibrated."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.frozen import FrozenEstimator

import ad_companion as adc
from ad_companion.alarms.events import EventCounter, group_alarms
from ad_companion.core import model_files
from ad_companion.data.site.schema import Site

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RAW = make_sensor_readings(1000, step="30min")
EXACT_COLUMNS = ["alarm", "source", "rules", "masked"]


def push_in_chunks(stream, rows, sizes):
    boundaries = [0, *np.cumsum(np.resize(sizes, len(rows)))]
    chunks = (stream.push(rows.iloc[start:stop]) for start, stop in pairwise(boundaries) if start < len(rows))
    return pd.concat([chunk for chunk in chunks if len(chunk)])


def assert_same_detections(streamed, batch):
    assert streamed.index.equals(batch.index) and streamed[EXACT_COLUMNS].astype(str).equals(
        batch[EXACT_COLUMNS].astype(str)
    )
    numeric_columns = ["score", "threshold", "rule_score", "confidence"]
    np.testing.assert_allclose(streamed[numeric_columns].astype(float), batch[numeric_columns], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", adc.list_detectors())
def test_loaded_and_streamed_scores_equal_batch_scores(name, tmp_path):
    raw = RAW.copy()
    raw.iloc[700, 2] = 1e4
    raw.iloc[750:760, 1] = np.nan
    raw.iloc[800:830] = np.nan
    monitor = adc.Monitor(Site(), adc.make_detector(name, "smoke")).fit(raw[:600])
    monitor.save(tmp_path / "monitor")
    loaded = adc.load_monitor(tmp_path / "monitor")
    batch = monitor.detect(raw[600:], history=raw[:600])
    assert loaded.detect(raw[600:], history=raw[:600]).equals(batch)
    assert_same_detections(push_in_chunks(loaded.stream(history=raw[:600]), raw[600:], [1, 1, 98, 2, 150]), batch)


@pytest.mark.parametrize("threshold", ["sigma", "conformal"])
def test_a_site_with_rules_outages_and_counters_is_saved_and_streamed(tmp_path, threshold):
    raw = adc.load_dataset("sim-site").cases[0].raw
    monitor = adc.Monitor("sim-site", adc.make_detector("fads", threshold=threshold)).fit(raw[:"2025-12-20"])
    monitor.save(tmp_path / "monitor")
    loaded = adc.load_monitor(tmp_path / "monitor")
    rows = raw[:"2026-02-10"]
    assert loaded.site_ == monitor.site_ and loaded.report_.equals(monitor.report_)
    assert_same_detections(push_in_chunks(loaded.stream(), rows, [1, 2, 1500, 7, 2100]), monitor.detect(rows))
    assert loaded.fit(raw[:"2025-12-20"]).detect(rows[-5000:]).equals(monitor.detect(rows[-5000:]))


@settings(max_examples=6)
@given(st.integers(0, 1000))
def test_a_stream_masks_dead_stuck_and_slow_sensors_as_the_batch_does(seed):
    rng = np.random.default_rng(seed)
    raw = make_sensor_readings(2200, columns=3, step="30min").assign(pump=0.0)
    raw["s2"] = raw["s2"][::2]
    for column, value in [(0, np.nan), (1, 7.0), (2, np.nan), (3, 1.0), (slice(None), np.nan)]:
        start = rng.integers(600, 1900)
        raw.iloc[start : start + rng.integers(1, 280), column] = value
    raw = raw.dropna(how="all")
    monitor = adc.Monitor(Site(), "fads").fit(raw[:500])
    assert_same_detections(
        push_in_chunks(monitor.stream(raw[:500]), raw[500:], rng.integers(1, 90, 20)),
        monitor.detect(raw[500:], raw[:500]),
    )


def test_a_stream_keeps_a_bounded_buffer():
    raw = make_sensor_readings(60_000).tz_localize("Asia/Tokyo")
    monitor = adc.Monitor(Site(), "spc").fit(raw[:1000])
    stream = monitor.stream()
    streamed = push_in_chunks(stream, raw, [10_000])
    assert len(stream.checkpoint.buffer) < 3.1 * 1440
    assert streamed.index.equals(raw.index) and str(streamed.index.tz) == "Asia/Tokyo"


def test_a_rejected_push_leaves_the_stream_unchanged():
    monitor = adc.Monitor(Site(), "fads").fit(RAW[:600])
    stream = monitor.stream(RAW[:600])
    future = RAW[600:601].set_axis(pd.DatetimeIndex(["2099-01-01"]))
    for rows, message in [
        (RAW[599:601], "must come after"),
        (future, "over 30 days"),
        (RAW[600:].drop(columns="s1"), "s1"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.push(rows)
    assert_same_detections(stream.push(RAW.iloc[600]), monitor.detect(RAW[600:601], RAW[:600]))


@given(st.lists(st.booleans(), max_size=60), st.integers(1, 4), st.integers(1, 5), st.integers(0, 60))
def test_events_are_groups_of_alarms_and_each_is_notified_once(alarms, persistence, cooldown, split):
    groups = "".join(str(int(alarm)) for alarm in alarms).split("0" * cooldown)
    expected_sizes = [group.count("1") for group in groups if group.count("1") >= persistence]
    events = group_alarms(alarms, persistence, cooldown)
    assert [len(rows) for rows in events] == expected_sizes
    counter = EventCounter(persistence, cooldown)
    counts = np.r_[counter.count(alarms[:split]), counter.count(alarms[split:])]
    assert list(np.flatnonzero(counts == persistence)) == [rows[persistence - 1] for rows in events]


@pytest.mark.parametrize("name", ["fads", "spc"])
def test_an_event_has_its_peak_its_variable_and_its_direction(name):
    raw = RAW.copy()
    raw.iloc[700:705, 2] -= np.array([20, 20, 30, 20, 20]) * raw["s2"].std()
    events = adc.Monitor(Site(), name).fit(raw[:600]).events(raw[699:707], raw[:699], persistence=2)
    (event,) = events.to_dict("records")
    assert (event["start"], event["source"], event["variable 1"], event["direction 1"]) == (
        raw.index[700],
        "model",
        "s2",
        "low",
    )
    assert name == "fads" or (event["peak"], event["end"]) == (raw.index[702], raw.index[704])


def test_recalibration_ignores_flagged_and_dead_rows_follows_a_change_and_is_logged(tmp_path):
    noise = pd.DataFrame(
        np.random.default_rng(0).normal(size=(30_000, 3)), make_sensor_readings(30_000).index, ["a", "b", "c"]
    )
    detector = adc.make_detector("pca").fit(noise[:10_000])
    monitor = adc.Monitor(Site(), FrozenEstimator(detector)).fit(noise[:10_000])
    initial_threshold = detector.threshold_
    for start in range(10_000, 30_000, 2000):
        month = noise[start : start + 2000].copy()
        month.iloc[:300] *= 1e3
        month.iloc[500:900] = np.nan
        monitor.recalibrate(month, "monthly")
    assert (
        monitor.detector_.threshold_ == pytest.approx(initial_threshold, rel=0.12) and monitor.log_[-1]["rows"] <= 1305
    )
    monitor.recalibrate(noise[-5000:] / 2, "quieter probes fitted").save(tmp_path / "monitor")
    loaded = adc.load_monitor(tmp_path / "monitor")
    *_, before, entry = loaded.log_
    assert (entry["old"], entry["new"], entry["reason"]) == (
        before["new"],
        loaded.detector_.threshold_,
        "quieter probes fitted",
    )
    assert entry["new"] == pytest.approx(initial_threshold / 2, rel=0.12) and detector.threshold_ == initial_threshold
    for rows, reason, message in [
        (noise[:50], "x", "needs 100"),
        (50 * noise, "x", "fit the monitor again"),
        (noise, " ", "reason"),
    ]:
        with pytest.raises(ValueError, match=message):
            monitor.recalibrate(rows, reason)
    assert len(monitor.log_) == 11


def test_a_file_of_another_type_or_a_newer_format_is_rejected(tmp_path, monkeypatch):
    monitor = adc.Monitor(Site(), "spc").fit(RAW)
    monitor.detector_.save(tmp_path / "detector")
    with pytest.raises(ValueError, match="holds a SPC, not a Monitor"):
        adc.load_monitor(tmp_path / "detector")
    with monkeypatch.context() as patch:
        patch.setattr(model_files, "FORMAT_VERSION", 3)
        monitor.save(tmp_path / "newer")
    with pytest.raises(ValueError, match="newer release"):
        adc.load_monitor(tmp_path / "newer")


@pytest.mark.parametrize("outage_row_count", [150, 500])
@pytest.mark.parametrize("columns", [["s2"], ["s0", "s1", "s2"]])
def test_a_stream_equals_the_batch_when_a_slow_sensor_returns_from_an_outage(outage_row_count, columns):
    raw = make_sensor_readings(1300, columns=3, step="30min")
    raw["s2"] = raw["s2"][::3]
    end = 600 + outage_row_count
    raw.loc[raw.index[600:end], columns] = np.nan
    monitor = adc.Monitor(Site(), "pca").fit(raw[:500])
    streamed = push_in_chunks(monitor.stream(raw[: end - 2]), raw[end - 2 : end + 60], [1, 2, 7])
    assert_same_detections(streamed, monitor.detect(raw[end - 2 : end + 60], raw[: end - 2]))
