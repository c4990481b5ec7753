"""`read_sensors` on the ways in which loggers write the time."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.data.readers.log import ReadLog
from ad_companion.data.readers.options import ReaderOptions
from ad_companion.data.readers.tables import Table
from ad_companion.data.readers.time_columns import find_time_column
from ad_companion.data.readers.times import AmbiguousDatesError, classify_time, parse_text_times

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIMES = pd.date_range("2023-10-13 09:20", periods=150, freq="20min")
HHMM = TIMES.hour * 100 + TIMES.minute
LOCAL_TIMES = TIMES - pd.Timedelta("7h")
SERIAL_DATES = (TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")
HOURS = pd.date_range("2023-10-13 01:00", periods=72, freq="h")
MONTHS = pd.date_range("2021-11-01", periods=15, freq="MS")


def make_levels(row_count):
    return np.random.default_rng(0).normal(40, 5, row_count).round(2)


@pytest.fixture
def read_columns(tmp_path):
    def write_and_read(columns, preamble="", has_header=True, **options):
        frame = pd.DataFrame(columns)
        frame["level"] = make_levels(len(frame))
        path = tmp_path / "a.csv"
        path.write_text(preamble + frame.to_csv(index=False, header=has_header), encoding="utf-8")
        return adc.read_sensors(path, **options)

    return write_and_read


def assert_levels_at(frame, expected_times):
    assert frame.index.tolist() == list(expected_times)
    assert frame.to_numpy().tolist() == make_levels(len(expected_times))[:, None].tolist()


def format_with_markers(template, morning, afternoon):
    return [time.strftime(template).replace("@", morning if time.hour < 12 else afternoon) for time in TIMES]


LAYOUTS = {
    "hhmm named after a zone": {"Year": TIMES.year, "DOY": TIMES.day_of_year, "MST": HHMM},
    "hhmm with any name": {"Year": TIMES.year, "Julian Day": TIMES.day_of_year, "Clock": HHMM},
    "a date and hhmm": {"Date": TIMES.strftime("%m/%d/%Y"), "HrMn": HHMM},
    "a fractional day of year": {"Year": TIMES.year, "DOY": TIMES.day_of_year + SERIAL_DATES % 1},
    "a two-digit year": {"YY": 23, "MM": TIMES.month, "DD": TIMES.day, "hh": TIMES.hour, "mm": TIMES.minute},
    "a month name": {"Year": TIMES.year, "Month": TIMES.strftime("%b"), "Day": TIMES.day, "Time": TIMES.time},
    "unknown names": {"Vuosi": 2023, "Kk": 10, "Pv": TIMES.day, "Tunti": TIMES.hour, "Minuutti": TIMES.minute},
    "minutes since midnight": {"Date": TIMES.date, "Time": TIMES.hour * 60 + TIMES.minute},
    "six digits": {"Date": TIMES.strftime("%y%m%d"), "Time": TIMES.strftime("%H%M%S")},
    "a serial date and a time": {"Date": SERIAL_DATES // 1, "Time": TIMES.time},
    "a time on day zero": {"Date": TIMES.date, "Time": TIMES.strftime("1899-12-30 %H:%M:%S")},
    "a constant export time": {"Exported": "2023-11-01 08:15", "Date": TIMES.date, "Time": TIMES.time},
    "ctime": {"time": [time.ctime() for time in TIMES]},
    "unpadded": {"time": [f"{time:%Y/%m/%d} {time.hour}:{time.minute}:0" for time in TIMES]},
    "a zone that begins like PM": {"time": TIMES.strftime("%Y-%m-%d %H:%M PST")},
    "a zone that begins like AM": {"time": TIMES.strftime("%Y-%m-%d %H:%M AEST")},
    "Spanish": {"time": format_with_markers("%d/%m/%Y %I:%M:%S @", "a.\xa0m.", "p.\xa0m.")},
    "Greek": {"time": format_with_markers("%d/%m/%Y %I:%M @", "π.μ.", "μ.μ.")},
    "Chinese": {"time": format_with_markers("%Y/%m/%d @%I:%M:%S", "上午", "下午")},
    "Korean": {"time": format_with_markers("%Y. %m. %d. @ %I:%M:%S", "오전", "오후")},
    "Japanese, split": {"Date": TIMES.date, "Time": format_with_markers("@ %I:%M", "午前", "午後")},
    "no marker": {"time": TIMES.strftime("%Y-%m-%d %I:%M")},
    "hours from 1 to 24": {"time": [f"{time:%Y-%m-%d} {time.hour or 24}:{time:%M}" for time in TIMES]},
    "a scaled serial date": {"time": TIMES, "stamp": SERIAL_DATES * 1e6},
    "a Unix time": {"time": TIMES, "created": LOCAL_TIMES.as_unit("ms").asi8},
    "the end of each interval": {"time": TIMES, "end": (TIMES + pd.Timedelta("20min")).strftime("%Y%m%d%H%M")},
    "a decimal year": {"time": TIMES, "Decimal Date": 2023 + (SERIAL_DATES - 44927) / 365},
    "an elapsed time": {"time": TIMES, "Elapsed (min)": np.arange(150) * 20},
    "repeated components": {"time": TIMES, "Month": TIMES.month, "Hour": TIMES.hour},
    "a local pair": {
        "UTC_DATE": TIMES.strftime("%Y%m%d"),
        "Time": HHMM,
        "LST_DATE": LOCAL_TIMES.strftime("%Y%m%d"),
        "LST_TIME": LOCAL_TIMES.strftime("%H%M"),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_time_layouts_give_the_same_frame(read_columns, layout):
    assert_levels_at(read_columns(LAYOUTS[layout]).tz_localize(None), TIMES)


@pytest.mark.parametrize(
    "formats",
    [["%Y%m%d", "%H%M"], ["%Y%m%d", "%H%M%S"], ["%Y", "%j", "%H%M"], ["%Y", "%m", "%d", "%H", "%M"]],
    ids=" ".join,
)
@pytest.mark.parametrize("clocks", [[TIMES], [TIMES, LOCAL_TIMES]], ids=["one clock", "two clocks"])
def test_components_are_found_without_a_header(read_columns, formats, clocks):
    columns = [times.strftime(time_format) for times in clocks for time_format in formats]
    assert_levels_at(read_columns(dict(enumerate(columns)), has_header=False), TIMES)


def test_steady_counters_remain_sensors(read_columns):
    steps = np.arange(150)
    counters = {"meter": 45212 + steps * 3.5, "Run time (min)": steps * 20, "Min": steps % 7, "pressure": 101_300.0}
    assert list(read_columns({"time": TIMES} | counters)) == [*counters, "level"]


def test_dry_rain_gauge_is_not_the_minute(read_columns):
    assert list(read_columns({"time": HOURS, "mm": 0.0})) == ["mm", "level"]


def test_depth_beside_repeated_dates_is_not_an_hour():
    cells = pd.DataFrame({"Date": np.repeat(["2023-10-13", "2023-10-14", "2023-10-15"], 4), "depth": [1, 2, 3, 4] * 3})
    assert find_time_column(Table(cells, {}), ReaderOptions(), ReadLog()).source_columns == ["Date"]


@pytest.mark.parametrize("time_format", ["%Y-%m", "%b %Y", "%B %Y", "%m/%Y", "%b-%y", "%YM%m", "%Y%m", "%Y %b"])
def test_month_stands_for_its_first_day(read_columns, time_format):
    assert_levels_at(read_columns({"Month": MONTHS.strftime(time_format)}), MONTHS)


def test_year_and_month_columns_are_monthly(read_columns):
    assert_levels_at(read_columns({"Year": MONTHS.year, "Month": MONTHS.month}), MONTHS)


@pytest.mark.parametrize("cell", ["Outlet 2001", "4711-20", "Set 10", "1:2", "Mar  1 14:00:00", "01 Mar 14:00"])
def test_tag_or_time_without_a_year_is_not_a_time(cell):
    assert classify_time(cell) is None


@pytest.mark.parametrize("midnight", ["00:00", "24:00"])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("times", [HOURS, HOURS[23:], HOURS[:24]], ids=["days", "midnight first", "one day"])
def test_midnight_under_the_previous_date_ends_that_day(times, direction, midnight):
    texts = [f"{time - pd.Timedelta('1s'):%Y-%m-%d} {time:%H:%M}".replace("00:00", midnight) for time in times]
    table = Table(pd.DataFrame({"time": texts[::direction]}), {})
    assert find_time_column(table, ReaderOptions(), ReadLog()).times.tolist() == times[::direction].tolist()


@pytest.mark.parametrize(
    "times",
    [
        (HOURS[:24] - pd.Timedelta("1h")).append(HOURS[:24] - pd.Timedelta("1h")),
        HOURS[(HOURS.hour >= 1) & (HOURS.hour <= 12)],
        HOURS[7:11].append(HOURS[7:11]),
    ],
    ids=["one day for each tag", "mornings", "one morning for each tag"],
)
def test_correct_times_are_not_moved(times):
    table = Table(pd.DataFrame({"time": times.astype("str")}), {})
    assert find_time_column(table, ReaderOptions(), ReadLog()).times.tolist() == times.tolist()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 1439), st.sampled_from(["7min", "30min", "1h", "3h"]), st.sampled_from([1, -1]))
def test_12_hour_clock_is_resolved_from_any_start(start_minute, step, direction):
    start = pd.Timestamp("2023-10-13") + pd.Timedelta(minutes=start_minute)
    times = pd.date_range(start, start + pd.Timedelta("2D"), freq=step)[::direction]
    table = Table(pd.DataFrame({"time": times.strftime("%Y-%m-%d %I:%M")}), {})
    assert find_time_column(table, ReaderOptions(), ReadLog()).times.tolist() == times.tolist()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.datetimes(pd.Timestamp("1975"), pd.Timestamp("2060")), min_size=1, max_size=20),
    st.sampled_from(["%m/%d/%Y %I:%M:%S.%f %p", "%c", "%H:%M:%S %d-%b-%Y", "%Y%m%dT%H%M%S", "%B %d, %Y %H:%M"]),
    st.sampled_from(["", "+0530", "-0800"]),
)
def test_parser_agrees_with_strptime(datetimes, time_format, offset):
    time_format = time_format.replace("%c", "%a %b %d %H:%M:%S %Y")
    offset = "" if time_format.endswith("%S %Y") else offset
    texts = pd.Series([f"{time.strftime(time_format)} {offset}".strip() for time in datetimes])
    expected = pd.to_datetime(texts, format=time_format + (" %z" if offset else ""))
    assert parse_text_times(texts, ReadLog(), "mdy").tolist() == expected.tolist()


@pytest.mark.parametrize("time_format", ["%y/%m/%d %H:%M", "%d.%m.%y %H:%M"])
def test_two_digit_year_needs_a_second_day_or_another_source(time_format):
    texts = pd.Series(TIMES.strftime(time_format))
    with pytest.raises(AmbiguousDatesError, match=r'date_order.*"dmy" or "ymd"'):
        parse_text_times(texts[:44], ReadLog())
    assert parse_text_times(texts[:44], ReadLog("pit_20231013.csv")).tolist() == TIMES[:44].tolist()
    assert parse_text_times(texts[:45], ReadLog()).tolist() == TIMES[:45].tolist()
    assert parse_text_times(texts[::72], ReadLog()).tolist() == TIMES[::72].tolist()


def test_digits_settle_a_two_digit_year():
    for text, expected in {"10/13/23 08:00": "2023-10-13 08:00", "98/10/13 08:00": "1998-10-13 08:00"}.items():
        assert parse_text_times(pd.Series([text]), ReadLog())[0] == pd.Timestamp(expected)


def test_date_is_joined_to_the_time_among_frequent_messages():
    rows = []
    for time in TIMES:
        rows += [
            [f"{time:%Y-%m-%d}", f"{time:%H:%M}", 1.5, 2.5],
            ["Wiper parked", *[None] * 3],
            ["Low", "retry", None, None],
        ]
    table = Table(pd.DataFrame(rows, columns=["Date", "Time", "a", "b"]), {})
    assert find_time_column(table, ReaderOptions(), ReadLog()).times.dropna().tolist() == TIMES.tolist()


@pytest.mark.parametrize(
    "preamble",
    [
        "Start time: 2023-10-13 09:20:00\nInterval: 20 min\n",
        "Exported,2023-11-01\nStart Date,13.10.2023\nStart Time,09:20\nLogging interval (s),1200\n",
        "# StartTime = 10/13/2023 9:20 AM\n# SamplePeriod = 00:20:00\n",
        "Started Fri Oct 13 09:20:00 2023\ndt,1.2E+3\n",
        "Date: 2023-10-13\nStart time: 09:20\nInterval: 1200000 ms\n",
        "Start,Interval (min)\n2023-10-13 09:20,20\n\n",
        "Date: 2023-10-13\nTime: 09:20\nScan rate: 19 min 60 s\n",
    ],
)
def test_start_and_interval_in_the_header_give_the_times(read_columns, preamble):
    frame = read_columns({"flow": make_levels(150)[::-1]}, preamble)
    assert_levels_at(frame[["level"]], TIMES)


def test_frequency_without_a_start_counts_from_the_placeholder(read_columns):
    frame = read_columns({"flow": make_levels(5)[::-1]}, "Sampling rate: 2 kHz\n")
    assert_levels_at(frame[["level"]], pd.date_range("2000", periods=5, freq="500us"))


@pytest.mark.parametrize(
    "columns",
    [{"Time (min)": np.arange(150) * 20}, {"Sample": range(150), "t [s]": np.arange(150) * 1200}, {"Time": TIMES.time}],
)
def test_start_in_the_header_dates_a_time_column(read_columns, columns):
    assert_levels_at(read_columns(columns, "Start: 2023-10-13 09:20\n"), TIMES)


@pytest.mark.parametrize(
    ("columns", "preamble", "message"),
    [
        ({"time": TIMES[9:14].strftime("%Y-%m-%d %I:%M")}, "", r"line 4.*12-hour.*time_format"),
        ({"DOY": TIMES.day_of_year, "Time": TIMES.time}, "", r"'DOY', line 2.*time_column"),
        ({"Day": TIMES.day, "Hour": TIMES.hour}, "", r"line 2.*time_column"),
        ({"Date": TIMES.strftime("%G-W%V-%u"), "Time": TIMES.time}, "", r"'Date', line 2.*time_format"),
        ({"when": TIMES.strftime("%b %d %H:%M:%S")}, "", "year is missing"),
        ({"Date": TIMES.date, "at": TIMES.strftime("%Hh%M'")}, "", r"'at', line 2"),
        ({"Date": pd.date_range("2023-10-13", periods=9).strftime("%b-%d")}, "", "a day or a month"),
        ({"flow": [1.5, 2.5, 2.0]}, "Start: 2023-10-13 09:20\n", "no interval"),
        ({"flow": [1.5, 2.5, 2.0]}, "Start: 13 de octubre 2023\nInterval: 1 h\n", "is not like"),
        ({"flow": [1.5, 2.5, 2.0]}, "Sample rate: 1.5 Hz\nInterval: 2 s\n", "no clear interval"),
        ({"id": 101, "julian": TIMES.day_of_year, "clock": HHMM}, "", r"'clock', line 2"),
        ({"flow": [1.5, 2.5, 2.0]}, "Sample rate: 60\n", "no clear interval"),
    ],
)
def test_unusable_time_information_raises_with_its_cause(read_columns, columns, preamble, message):
    with pytest.raises(ValueError, match=message):
        read_columns(columns, preamble)


def test_empty_time_column_option_numbers_the_rows(read_columns):
    frame = read_columns({"Hour": [7, 3, 9]}, "Sample rate: 60\n", time_column="")
    assert_levels_at(frame[["level"]], pd.date_range("2000", periods=3, freq="s"))


@pytest.mark.parametrize("name", ["Date", "Time"])
def test_time_column_option_brings_the_other_half(read_columns, name):
    assert_levels_at(read_columns({"Date": TIMES.date, "Time": TIMES.time}, time_column=name), TIMES)


def test_12_hour_time_format_without_a_marker_is_resolved(read_columns):
    time_format = "%d/%m/%Y %I:%M"
    assert_levels_at(read_columns({"time": TIMES.strftime(time_format)}, time_format=time_format), TIMES)


@pytest.mark.parametrize(("name", "is_used"), [("Sample time", True), ("Sunrise", False), ("Run time", False)])
def test_daily_rows_use_only_a_time_of_day_that_is_theirs(read_columns, name, is_used):
    times = pd.date_range("2023-10-13 06:30", periods=9, freq="1441min")
    assert_levels_at(read_columns({"Date": times.date, name: times.time}), times if is_used else times.normalize())


def test_year_alone_is_yearly(read_columns):
    assert_levels_at(read_columns({"Year": range(1991, 2011)}), pd.date_range("1991", "2010", freq="YS"))


def test_gaps_of_a_counter_are_gaps_in_time(read_columns):
    numbers = np.array([0, 1, 2, 3, 7, 8, 9])
    assert_levels_at(read_columns({"Sample": numbers + 1}, "Start: 2023-10-13 09:20\nStep: 20 min\n"), TIMES[numbers])


def test_year_first_day_needs_date_order_or_another_file(read_columns, tmp_path):
    texts = TIMES.strftime("%y/%m/%d %H:%M")
    with pytest.raises(ValueError, match="date_order"):
        read_columns({"time": texts[:44]})
    assert_levels_at(read_columns({"time": texts[:44]}, date_order="ymd"), TIMES[:44])
    pd.DataFrame({"time": texts[44:116], "level": make_levels(116)[44:]}).to_csv(tmp_path / "b.csv", index=False)
    assert_levels_at(adc.read_sensors(tmp_path), TIMES[:116])
