"""Angles, counters, reports by exception and silent sensors, from the type tests to `detect`."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import circmean

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.grid import infer_step
from ad_companion.data.preprocessing.inference import resolve_sensor_types
from ad_companion.data.preprocessing.pipeline import preprocess
from ad_companion.data.sensor_types import is_angle, is_cumulative_counter, is_reported_by_exception
from ad_companion.data.site.schema import Site, read_site

SEEDS = st.integers(0, 2**16)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_detect(frame, site_text=None, method="spc", **options):
    frame.to_csv("plant.csv")
    if site_text:
        Path("site.toml").write_text(site_text)
        options["site"] = "site.toml"
    return adc.detect("plant.csv", method=method, **options)


def list_check_events(result):
    events = result.events[result.events["confidence"].isna()]
    return events[["source", "variable 1", "start", "end"]].to_numpy().tolist()


def make_scans(row_count=1500):
    """Return quantized readings at every scan, with a set point that changes twice."""
    readings = make_sensor_readings(row_count, columns=3, step="10min")
    scans = (readings / readings.std() * 1.2).round().rolling(3, min_periods=1).median().round()
    return scans.assign(set_point=np.select([np.arange(row_count) < limit for limit in (40, 90)], [20.0, 22], 21))


def apply_deadband(scans):
    return scans.where(scans.diff() != 0).dropna(how="all")


@given(SEEDS, st.sampled_from([0, -180]), st.sampled_from([0.1, 10, 22.5]))
def test_wrapping_direction_is_an_angle(seed, low, resolution):
    rng = np.random.default_rng(seed)
    heading = 70 * np.sin(np.arange(1000) / 30) + rng.normal(0, 6, 1000)
    values = (heading / resolution).round() * resolution % 360 + low
    assert is_angle(np.where(rng.random(1000) < 0.3, np.nan, values))


@given(SEEDS)
def test_levels_within_a_turn_are_not_angles(seed):
    rng = np.random.default_rng(seed)
    is_running = np.arange(1000) % 100 < 50
    levels = [
        rng.uniform(0, 360, 1000),
        rng.normal(0, 50, 1000),
        180 + 179 * np.sin(np.arange(1000) / 20),
        rng.normal(350, 3, 1000) * is_running,
        rng.normal(np.where(is_running, 320, 20), 4),
        is_running * 360,
        np.full(5, np.nan),
        np.empty(0),
    ]
    assert not any(map(is_angle, levels))


@given(SEEDS, st.sampled_from([0, -180]))
def test_circular_variable_matches_scipy_and_stays_one_column(seed, low):
    times = pd.date_range("2025-01-01 00:10", periods=60, freq="10min")
    raw = pd.DataFrame({"vane": np.random.default_rng(seed).normal(0, 30, 60) % 360 + low}, times)
    site = Site(variables={"vane": {"circular": True}}, preprocessing={"step": "30 min"})
    expected = circmean(raw["vane"].to_numpy().reshape(-1, 3), high=low + 360, low=low, axis=1)
    np.testing.assert_allclose(preprocess(raw, site).readings["vane"], expected)
    assert np.array_equal(preprocess(raw, Site(variables=site.variables)).readings, raw)


def test_detect_recognizes_an_angle_and_does_not_flag_its_far_side():
    frame = make_sensor_readings(1500, step="10min")
    frame["vane"] = np.random.default_rng(0).normal(12, 6, 1500) % 360
    frame.iloc[[100, 300], -1] = [-9999, -5000]
    result = run_detect(frame, step="30 min")
    assert [event[0] for event in list_check_events(result)] == ["code", "range"]
    assert not result.examined.readings["vane"].between(40, 340).any()
    assert any("Angles" in note and "'vane'" in note for note in result.notes)


@given(SEEDS, st.sampled_from([12, 24, 144, 500]))
def test_total_with_resets_is_a_counter(seed, period):
    increments = pd.Series(np.random.default_rng(seed).gamma(2, size=600))
    assert is_cumulative_counter(increments.groupby(increments.index // period).cumsum().to_numpy())


@given(SEEDS)
def test_levels_and_states_are_not_counters(seed):
    rng = np.random.default_rng(seed)
    rows = np.arange(2000)
    rain = rng.gamma(1, size=2000) * (rng.random(2000) < 0.1)
    filter_pressure = 50 + rows % 100
    levels = [rain, rows // 50 % 2, rows // 24 % 7, filter_pressure, rows % 100 + rng.normal(size=2000)]
    assert not any(map(is_cumulative_counter, levels))


@pytest.mark.parametrize("step", ["10 min", "30 min"])
@pytest.mark.parametrize("period", [144, 1460], ids=["daily", "once near the end"])
def test_counter_reset_changes_no_increment_and_is_no_event(step, period):
    frame = make_sensor_readings(1500, step="10min")
    rows = np.arange(1500)
    frame["meter"] = 2.0 * (rows % period) + 90_000 * (period > 1000) * (rows < period)
    result = run_detect(frame, step=step)
    assert set(result.examined.readings["meter"].dropna()) == {2 * int(step[:2]) / 10}
    assert list_check_events(result) == []


@given(SEEDS, st.floats(0.1, 0.9), st.sampled_from([1e-6, 0.1, 1, 3]))
def test_lost_packets_are_not_reports_by_exception(seed, loss_rate, resolution):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=2000).cumsum() / resolution).round() * resolution
    rows = np.flatnonzero(rng.random(2000) > loss_rate)
    assert not is_reported_by_exception(values[rows], np.diff(rows))


@given(SEEDS)
def test_deadband_without_quantization_is_recognized(seed):
    values = np.random.default_rng(seed).normal(size=2000).cumsum()
    rows = [0]
    for row, value in enumerate(values):
        if abs(value - values[rows[-1]]) > 2:
            rows.append(row)
    assert is_reported_by_exception(values[rows], np.diff(rows))


def test_detect_restores_the_scans_of_a_deadband_log():
    scans = make_scans()
    log = apply_deadband(scans)
    result = run_detect(log, "preprocessing.dead_after = '6 h'")
    assert result.monitor.step_ == pd.Timedelta("10min") < infer_step(log)
    assert np.array_equal(result.examined.readings, scans[: log.index[-1]])
    assert result.monitor.detector_.columns_ == list(scans)
    assert result.scores["score"].notna().all()
    assert list_check_events(result) == []
    assert "Reported by exception" in " ".join(result.summary)
    assert "stopped reporting" not in " ".join(result.summary)


def test_scan_interval_is_found_despite_jitter():
    log = apply_deadband(make_scans())
    log.index += pd.to_timedelta(np.random.default_rng(0).integers(0, 3000, len(log)), "ms")
    assert infer_step(log, list(log)) == pd.Timedelta("10min")


def test_outage_or_sentinel_ends_a_hold():
    times = pd.date_range("2025-01-01", periods=12, freq="h")
    raw = pd.DataFrame({"valve": {0: 5, 2: -99, 3: 6, 10: 7}, "flow": {1: 1, 4: 2, 9: 3, 11: 4}}).sort_index()
    config = {"step": "1 h", "by_exception": True, "logger_timeout": "2 h", "missing": [-99]}
    raw = raw.set_axis(times[raw.index])
    readings = preprocess(raw, resolve_sensor_types(Site(preprocessing=config), raw)).readings.fillna(0)
    assert list(readings["valve"]) == [5, 5, 0, 6, 6, 6, 6, 0, 0, 0, 7, 7]
    assert list(readings["flow"]) == [0, 1, 1, 1, 2, 2, 2, 0, 0, 3, 3, 4]


def test_flagged_training_report_is_not_replaced_by_the_one_before():
    scans = make_scans()
    scans.iloc[200:205, 0] = 1e5
    readings = run_detect(apply_deadband(scans)).examined.readings
    assert list(np.flatnonzero(readings["s0"].isna())) == list(range(200, 205))


def test_site_file_states_or_denies_reports_by_exception_and_init_drafts_them():
    log = apply_deadband(make_scans())
    expected = run_detect(log)
    assert main(["init", "plant.csv"]) == 0
    assert all(variable.by_exception for variable in read_site("site.toml").variables.values())
    assert adc.detect(site="site.toml", method="spc").scores.equals(expected.scores)
    assert np.array_equal(adc.load_dataset("site.toml").cases[0].readings, expected.examined.readings)

    site_text = "variables = { s0.by_exception = false, s1 = {}, set_point.by_exception = true }"
    variables = run_detect(log, site_text).monitor.site_.variables
    assert [variable.by_exception for variable in variables.values()] == [False, True, True]
    assert run_detect(log, "preprocessing.by_exception = false").monitor.step_ > pd.Timedelta("10min")


@pytest.mark.parametrize("keys", [{"form": "total", "by_exception": True}, {"form": "angle", "circular": True}])
def test_type_that_contradicts_the_form_is_rejected(keys):
    with pytest.raises(ValueError, match=f"form='{keys['form']}'"):
        Site(variables={"x": keys})


def test_saved_monitor_streams_a_deadband_log_like_a_batch():
    """The set point's last report is older than the stream's history, and an outage later ends its hold."""
    scans = make_scans(1300)
    scans["meter"] = (scans["s0"] > scans["s0"].median()).cumsum()
    scans.iloc[700:720, 1] = -9999
    log = apply_deadband(scans).drop(scans.index[1000:1040], errors="ignore")
    result = run_detect(log, "preprocessing.dead_after = '6 h'")
    result.monitor.save("monitor.adc")
    monitor = adc.load_monitor("monitor.adc")
    assert all(variable.by_exception for variable in monitor.site_.variables.values())
    stream = monitor.stream()
    streamed = pd.concat([stream.push(log[start : start + 37]) for start in range(0, len(log), 37)])
    assert len(stream.checkpoint.buffer) < len(log) / 5
    np.testing.assert_allclose(streamed["score"].astype(float), monitor.detect(log)["score"])
    set_point = result.examined.readings["set_point"]
    assert set_point[:1000].notna().all() and set_point[1040:].isna().all()


def test_each_silence_is_one_event_even_across_an_outage():
    frame = make_sensor_readings(1500, step="1h")
    times = frame.index
    frame.iloc[:300, 3] = np.nan  # installed late
    frame.iloc[600:604, 0] = np.nan  # not yet overdue
    frame.iloc[700:760, 1] = np.nan
    frame.iloc[1000:, 1] = np.nan
    frame.loc[times.hour % 6 != 0, "s2"] = np.nan
    result = run_detect(frame.drop(times[1100:1303]))
    expected = [["silent", "s1", times[706], times[759]], ["silent", "s1", times[1006], times[-1]]]
    assert list_check_events(result) == expected
    result.write("anomalies")
    assert "s1: silent in 345 rows" in Path("anomalies/report.html").read_text(encoding="utf-8")

    frame[800:900].assign(s0=np.nan).to_csv("later.csv")
    later_result = adc.detect("later.csv", model="anomalies/monitor.adc")
    assert list_check_events(later_result) == [["silent", "s0", times[807], times[899]]]


def test_routine_gaps_and_frozen_periods_are_not_events():
    frame = make_sensor_readings(1500, step="1h")
    frame.loc[frame.index.hour < 10, "s0"] = np.nan
    frame.loc["2024-02-01":"2024-02-05", ["s0", "s1", "s2"]] = np.nan
    site_text = "[variables]\ns0 = {}\ns1.frozen = [{ from = 2024-02-01 }]\ns2.timeout = '6 d'\ns3 = {}"
    result = run_detect(frame, site_text)
    assert result.monitor.site_.variables["s0"].timeout == timedelta(hours=33)
    assert [event[:2] for event in list_check_events(result)] == [["silent", "s0"]]


@pytest.mark.parametrize(("first_row", "expected_source"), [(1450, "range"), (1000, "model")])
def test_sensor_that_dies_at_zero_is_one_event(first_row, expected_source):
    frame = make_sensor_readings(1500, step="1h")
    frame.iloc[first_row:, 1] = 0
    frame.iloc[700, 0] += 8 * frame["s0"].std()
    frame.iloc[800:830, 2] = 1e4
    events = run_detect(frame).events
    final_events = events[events["end"] >= frame.index[first_row]]
    assert final_events[["source", "variable 1", "end"]].to_numpy().tolist() == [
        [expected_source, "s1", frame.index[-1]]
    ]
    assert list(events["source"][events["start"].between(*frame.index[[800, 830]])]) == ["range"]
    assert list(events["source"][events["peak"] == frame.index[700]]) == ["model"]


def test_shutdown_is_an_event_of_the_detector():
    frame = make_sensor_readings(1500, step="1h")
    frame.iloc[1000:, :2] = 0
    events = run_detect(frame).events
    assert list(events["source"][events["end"] >= frame.index[1000]]) == ["model"]
