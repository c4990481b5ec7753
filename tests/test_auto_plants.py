"""`detect` with its defaults, on simulated plants that a linear model with one adaptive threshold gets wrong."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import ad_companion as adc

ROW_COUNT = 9000  # the first third is for training
TIMES = pd.date_range("2026-03-02", periods=ROW_COUNT, freq="15min", name="time")
ROWS = np.arange(ROW_COUNT)
WEEK_COUNT = 6000 / 672
FAULTS = [slice(start, start + 40) for start in (4300, 6100, 7900)]


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def detect(tmp_path):
    def detect_in_frame(frame, **options):
        frame.to_parquet(tmp_path / "plant.parquet")
        result = adc.detect(tmp_path / "plant.parquet", **options)
        detector = result.monitor.detector_
        detector.save(tmp_path / "auto.adc")  # each plant fits other components, and all must survive saving
        assert adc.load_detector(tmp_path / "auto.adc").score(frame[-200:]).equals(detector.score(frame[-200:]))
        return result

    return detect_in_frame


def draw_slow_process(rng, pole=0.97):
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=ROW_COUNT))


def add_noise(rng, **signals_and_stds):
    columns = {name: signal + rng.normal(0, std, ROW_COUNT) for name, (signal, std) in signals_and_stds.items()}
    return pd.DataFrame(columns, TIMES)


def make_fan(rng, speed=None, outdoor=None):
    """Return six sensors of a ventilation fan, which are linear in its `speed` and in the `outdoor` temperature."""
    speed = 900 + 90 * draw_slow_process(rng) if speed is None else speed
    outdoor = 10 + 3 * draw_slow_process(rng, 0.99) if outdoor is None else outdoor
    return add_noise(
        rng,
        speed=(speed, 5),
        airflow=(400 + 2 * speed, 12),
        current=(3 + speed / 100, 0.06),
        outdoor=(outdoor, 0.2),
        intake=(outdoor, 0.2),
        casing=(outdoor + speed / 60, 0.3),
    )


def add_offsets(frame, column, offset):
    for rows in FAULTS:
        frame.loc[TIMES[rows], column] += offset
    return frame


def find_event(result, row, tolerance=8):
    """Return the only event that starts at most `tolerance` rows after `row`."""
    (event_id,) = result.events.index[result.events["start"].between(TIMES[row], TIMES[row + tolerance])]
    return result.events.loc[event_id]


def assert_detected(result, column, direction=None, faults=FAULTS, tolerance=8):
    """Assert that each fault opens an event that names `column`, and that other rows rarely alarm."""
    is_normal = ROWS >= ROW_COUNT // 3
    for rows in faults:
        event = find_event(result, rows.start, tolerance)
        assert event["variable 1"] == column
        assert direction in (None, event["direction 1"])
        is_normal[rows.start : rows.stop + 20] = False
    assert result.scores["alarm"][is_normal].mean() < 0.04
    assert len(result.events) <= len(faults) + 1.5 * WEEK_COUNT


def test_fault_within_one_operating_mode_is_detected(rng, detect):
    speed = np.repeat(rng.choice([0.0, 500, 800, 1200], ROW_COUNT // 50), 50)
    for rows in FAULTS:
        speed[rows.start - 50 : rows.stop + 10] = 500
    frame = make_fan(rng, speed)
    frame["current"] = 20 * (speed / 1200) ** 3 + 2 * (speed > 0) + rng.normal(0, 0.06, ROW_COUNT)
    assert_detected(detect(add_offsets(frame, "current", 0.9)), "current", "high")


def test_training_fault_is_named_and_hides_no_later_fault(rng, detect):
    frame = add_offsets(make_fan(rng), "current", -0.8)
    frame.loc[TIMES[1000:1200], "current"] += 2
    result = detect(frame)
    assert_detected(result, "current", "low")
    (period,) = result.monitor.detector_.suspect_periods_
    assert period["column"] == "current"
    assert abs(pd.to_datetime([period["start"], period["end"]]) - TIMES[[1000, 1200]]).max() < pd.Timedelta("3h")
    assert any("look faulty" in sentence and "current from 2026-03-12" in sentence for sentence in result.summary)


def test_level_shift_late_in_training_is_the_current_state(rng, detect):
    frame = add_offsets(make_fan(rng), "current", 0.8)
    frame.loc[TIMES[2850:], "casing"] += 60
    result = detect(frame)
    assert_detected(result, "current", "high")
    assert not result.monitor.detector_.suspect_periods_


def test_heater_that_starts_in_a_new_season_hides_no_fault(rng, detect):
    outdoor = 16 + 12 * np.cos(np.pi * ROWS / 6000) + 3 * np.sin(2 * np.pi * ROWS / 96) + draw_slow_process(rng)
    frame = add_offsets(make_fan(rng, outdoor=outdoor), "current", 0.8)
    frame["heater"] = 2 * np.maximum(10 - outdoor, 0) + rng.normal(1, 0.1, ROW_COUNT)
    result = detect(frame)
    assert_detected(result, "current", "high")
    assert result.scores["threshold"].max() < 4 * result.scores["threshold"].min()


def test_new_setting_is_one_short_event_and_takes_no_blame(rng, detect):
    frame = add_offsets(make_fan(rng), "current", 0.8)
    frame["firmware"] = np.where(ROWS < 3600, 3.0, 4.0)
    frame["duct"] = 5 * frame["firmware"] + rng.normal(0, 0.2, ROW_COUNT)
    result = detect(frame)
    assert find_event(result, 3590, tolerance=10)["alarms"] < 150
    assert_detected(result, "current", "high")


@pytest.mark.parametrize(("gain", "offset", "direction"), [(1, 0.9, "high"), (0.1, 0, "low")])
def test_lasting_fault_is_one_event_beside_which_later_faults_open_their_own(rng, detect, gain, offset, direction):
    frame = add_offsets(make_fan(rng), "intake", -5)
    frame.loc[TIMES[3500:], "current"] = gain * frame["current"][3500:] + offset
    result = detect(frame)
    lasting_event = find_event(result, 3500)
    assert lasting_event["end"] == TIMES[-1]
    assert list(lasting_event[["variable 1", "direction 1"]]) == ["current", direction]
    assert "intake" not in list(lasting_event)
    later_events = result.events[result.events["start"] > lasting_event["start"]]
    assert list(later_events["start"]) == [TIMES[rows.start] for rows in FAULTS]
    assert set(later_events["variable 1"]) == {"intake"}

    stream = result.monitor.stream(history=frame[:3000])
    notifications = pd.concat(stream.push(frame[start : start + 1310]) for start in range(3000, ROW_COUNT, 1310))
    assert list(notifications.index[notifications["notify"]]) == list(result.events["start"])


def test_slow_drift_of_a_redundant_sensor_stays_in_alarm(rng, detect):
    frame = make_fan(rng)
    frame["current"] += np.interp(ROWS, [4000, 9000], [0, 2])
    result = detect(frame)
    last_event = result.events.iloc[-1]
    assert last_event["variable 1"] == "current"
    assert last_event["start"] < TIMES[5500] and last_event["end"] == TIMES[-1]


@pytest.mark.parametrize("lower_bound", [0, -180])
def test_angle_is_circular(rng, detect, lower_bound):
    direction = lower_bound + 60 * draw_slow_process(rng, 0.99)
    angles = add_offsets(add_noise(rng, vane=(direction, 2), yaw=(direction, 2), mast=(direction + 90, 2)), "yaw", 40)
    frame = make_fan(rng).join((angles - lower_bound) % 360 + lower_bound)
    result = detect(frame)
    assert_detected(result, "yaw", "high")
    expected = result.monitor.detector_.expected(frame)["expected", "yaw"]
    assert expected.between(lower_bound, lower_bound + 360).all()
    assert np.quantile(np.abs((expected - direction + 180) % 360 - 180), 0.99) < 10


def test_running_on_a_sunday_is_detected(rng, detect):
    is_running = (TIMES.day_of_week < 5) & (TIMES.hour >= 5) & (TIMES.hour < 21)
    sundays = [slice(672 * week + 610, 672 * week + 650) for week in (6, 9, 11)]
    for rows in sundays:
        is_running[rows] = True
    result = detect(make_fan(rng, np.where(is_running, 900 + 30 * draw_slow_process(rng), 200)))
    assert all(result.scores["alarm"][rows].mean() > 0.9 for rows in sundays)
    assert result.scores["alarm"][3000:].mean() < 0.04


@pytest.mark.parametrize("change", ["slower", "clipped"])
def test_changed_waveform_is_detected(rng, detect, change):
    faults = [slice(rows.start, rows.start + 200) for rows in FAULTS]
    is_faulty = np.isin(ROWS, np.r_[*faults])
    wave = np.sin(np.cumsum(np.where(is_faulty & (change == "slower"), 0.15, 0.3)))
    wave = np.where(is_faulty & (change == "clipped"), (2 * wave).clip(-1, 1), wave)
    result = detect(make_fan(rng).assign(damper=wave + rng.normal(0, 0.02, ROW_COUNT)))
    assert_detected(result, "damper", faults=faults, tolerance=64)


def test_every_sensor_reads_low_in_a_shutdown(rng, detect):
    frame = make_fan(rng)
    frame.loc[TIMES[5000:5040], ["speed", "airflow", "current"]] = 0
    event = find_event(detect(frame), 5000)
    assert [event[f"direction {rank}"] for rank in (1, 2, 3)] == ["low"] * 3
    attributions = adc.make_detector().fit(frame[:3000]).explain(frame[4000:5100])
    assert (attributions[1000:1040][["speed", "airflow", "current"]] < 0).all(axis=None)


def test_budget_that_training_cannot_calibrate_is_noted_and_the_fault_reported(rng, detect):
    frame = make_fan(rng)[:1260].set_axis(pd.date_range("2026", periods=1260, freq="1s"))
    frame.iloc[900:940, 2] += 1
    result = detect(frame, budget="1/week")
    assert result.scores["alarm"][900:940].mean() > 0.8
    assert any("420 calibration rows are too few" in note for note in result.notes)
