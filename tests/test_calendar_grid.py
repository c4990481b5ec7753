"""Daily, weekly and monthly rows keep their own timestamps."""

import pandas as pd
import pytest
from conftest import make_sensor_readings

import ad_companion as adc

ROW_COUNT = 240
DAYS_IN_PARIS = pd.date_range("2023-09-01", periods=ROW_COUNT, freq="D", tz="Europe/Paris")
CALENDARS = {
    "month starts": pd.date_range("2001-01-01", periods=ROW_COUNT, freq="MS"),
    "month ends in a zone": pd.date_range("2001-01-31", periods=ROW_COUNT, freq="ME", tz="America/New_York"),
    "quarters": pd.date_range("1961-01-01", periods=ROW_COUNT, freq="QS", unit="ns"),
    "Mondays": pd.date_range("2018-01-01 08:00", periods=ROW_COUNT, freq="W-MON"),
    "days in a zone": DAYS_IN_PARIS,
    "days with two offsets": DAYS_IN_PARIS.tz_convert("UTC"),
}


@pytest.mark.parametrize("times", CALENDARS.values(), ids=CALENDARS)
def test_results_have_the_timestamps_and_the_readings_of_the_input(times, tmp_path):
    frame = make_sensor_readings(ROW_COUNT).set_axis(times.rename("time"))
    frame.iloc[200, 0] += 6 * frame["s0"].std()
    result = adc.detect(frame.drop(times[150]), train=120)
    assert len(result.scores) == ROW_COUNT
    pd.testing.assert_frame_equal(
        result.examined.readings.dropna(), frame.drop(times[150]), check_freq=False, check_index_type=False
    )
    assert times[200] in set(result.events["start"])
    result.write(tmp_path)

    for rows in frame[:150], frame[151:152], frame[152:]:
        daily = adc.detect(rows, train=120, state=tmp_path / "state", since="1950-01-01")
    pd.testing.assert_frame_equal(daily.scores, result.scores, check_dtype=False, check_index_type=False, rtol=1e-4)
