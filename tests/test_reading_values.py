"""Number formats, fill values, long tables, and files that hold different sensors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.data.readers.api import read_files
from ad_companion.data.readers.log import ReadLog
from ad_companion.data.readers.normalization import convert_to_readings
from ad_companion.data.readers.numbers import infer_decimal_mark, is_number, parse_column
from ad_companion.data.readers.options import ReaderOptions
from ad_companion.data.readers.tables import Table
from ad_companion.data.screening import find_sentinel_values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAN = np.nan


def make_frame(columns, start="2025-02-17", step="h"):
    frame = pd.DataFrame(columns)
    return frame.set_axis(pd.date_range(start, periods=len(frame), freq=step, name="time"))


def make_noise(mean, row_count=200, seed=0):
    return np.random.default_rng(seed).normal(mean, abs(mean) / 20, row_count).round(2)


@pytest.fixture
def read_frames(tmp_path):
    def write_and_read(frames_by_stem, columns=None):
        for stem, frame in frames_by_stem.items():
            frame.to_csv(tmp_path / f"{stem}.csv")
        return read_files([tmp_path / f"{stem}.csv" for stem in frames_by_stem], columns, ReaderOptions())

    return write_and_read


@pytest.mark.parametrize(
    ("cells", "expected", "unit"),
    [
        (["'-0.5", "'+2", "1.5"], [-0.5, 2, 1.5], ""),
        (["$1,200.50", "-$3.25", "$-4", "($5.00)", "$(6.00)", "$ 7"], [1200.5, -3.25, -4, -5, -6, 7], "$"),
        (["12.50 €", "(3.25 €)", "0"], [12.5, -3.25, 0], "€"),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3], "CHF"),
        (["12.5-", "3", "1,000.5-"], [-12.5, 3, -1000.5], ""),
        (["(12.5)", "3", "(4)"], [-12.5, 3, -4], ""),
        (["(12.5)", "-3", "4"], [NAN, -3, 4], ""),
        (["−1.5", "2e-3", "1\u202f200"], [-1.5, 0.002, 1200], ""),
        (["640 W", "1.25 kW", "500 mW", "-2 MW", "0"], [640, 1250, 0.5, -2e6, 0], "W"),
        (["1.5 kW", "2 kW", "0"], [1.5, 2, 0], "kW"),
        (["900 µS/cm", "1.2 mS/cm"], [9e-4, 1.2e-3], "S/cm"),
        (["512 KiB", "2 MiB"], [524_288, 2_097_152], "B"),
        (["950", "1.2k", "1.5k"], [950, 1200, 1500], ""),
        (["4 m³/h", "5.5 m³/h"], [4, 5.5], "m3/h"),
        (["0 mm", "0 mm"], [0, 0], "mm"),
        (["20 °C", "21 °C", "70 °F"], [20, 21, NAN], "°C"),
        (["1.5", "2.5", "3.5", "4.5E"], [1.5, 2.5, 3.5, NAN], ""),
        (["Err12"] * 5 + ["#DIV/0!", "<0.05", "8.4"], [NAN] * 7 + [8.4], ""),
        (["E-07"] * 9 + ["8.4", "8.5", "8.7"], [NAN] * 9 + [8.4, 8.5, 8.7], ""),
        (["1e999", "2.", ".5", None, " "], [NAN, 2, 0.5, NAN, NAN], ""),
        ([1.5, "2.5", None], [1.5, 2.5, NAN], ""),
    ],
)
def test_cells_are_parsed_with_their_sign_and_unit(cells, expected, unit):
    parsed = parse_column(pd.Series(cells, name="x"))
    np.testing.assert_allclose(parsed.values, expected)
    assert parsed.unit == unit


@pytest.mark.parametrize("cells", [["00A1F", "00A1F", "00217"], ["1-A", "2-A"], ["1.2.3", "1.2.4"], ["Err1", "Err2"]])
def test_column_without_readings_is_text(cells):
    assert parse_column(pd.Series(cells)).values is None


def test_suffix_that_is_a_unit_or_a_factor_is_refused():
    with pytest.raises(ValueError, match="with and without 'K'"):
        parse_column(pd.Series(["950", "970", "990", "1.1 K", "1.2 K", "1.3 K", "1.4 K"], name="rate"))


def test_is_number_accepts_signs_and_currencies():
    assert all(map(is_number, ["'-0.5", "$12", "12,50 €", "(3.5)", "7-", "−2"]))
    assert not any(map(is_number, ["", "$", "(3", "-3-", "$STOP$", "10m", "2024-05", "Err12", "(kW)"]))
    assert is_number("1.2 kW", allow_unit=True)


def test_cells_with_affixes_vote_for_the_decimal_mark():
    assert infer_decimal_mark(["1,234 kW", "12,5 kW"], "\t") == ","
    assert infer_decimal_mark(["$1,234"], ";") == "."
    with pytest.raises(ValueError, match="'4,234 kW'"):
        infer_decimal_mark(["950 W", "4,234 kW"], "\t")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=20),
    st.sampled_from([("{}", "'-{}"), ("${}", "(${})"), ("{}", "{}-"), ("{} €", "-{} €"), ("{} kWh", "({}) kWh")]),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_formatted_numbers_round_trip(cents, formats, marks):
    digits = [f"{abs(value) / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents]
    cells = [formats[value < 0].format(text) for value, text in zip(cents, digits, strict=True)]
    assert list(parse_column(pd.Series(cells), marks[1]).values) == [value / 100 for value in cents]


def test_unit_prefix_is_unified_within_and_between_files(read_frames):
    result = read_frames(
        {
            "meter_1": make_frame({"power": ["640 W", "1.25 kW", "900 W"]}),
            "meter_2": make_frame({"power": ["1.5 kW", "2 kW", "1.75 kW"]}, "2025-02-18"),
        }
    )
    assert list(result.frame["power"]) == [640, 1250, 900, 1500, 2000, 1750]
    assert result.units == {"power": "W"}


@pytest.mark.parametrize("marker", ["Err12", "#DIV/0!", "E 04", "Sensor fault"])
def test_column_of_mostly_error_markers_is_a_sensor(read_frames, marker):
    oxygen = pd.Series(make_noise(8)).where(np.arange(200) % 20 == 7)
    frame = make_frame({"temp": make_noise(15), "oxygen": oxygen.astype(object).fillna(marker)})
    np.testing.assert_array_equal(read_frames({"tank": frame}).frame["oxygen"], oxygen)


def test_requested_column_of_only_error_markers_is_empty(read_frames):
    frame = make_frame({"temp": make_noise(15), "oxygen": "Err12"})
    assert read_frames({"tank": frame}, ["temp", "oxygen"]).frame.count().to_dict() == {"temp": 200, "oxygen": 0}


@pytest.mark.parametrize(
    ("mean", "fill_value", "fill_count"),
    [(2, 99, 170), (2, 99.9, 3), (250, 999, 20), (3, 999, 199), (1010, 9999, 150), (-5, 99, 100)],
)
def test_fill_values_are_missing(read_frames, mean, fill_value, fill_count):
    expected = make_noise(mean) + 0.001
    expected[np.random.default_rng(1).permutation(200)[:fill_count]] = NAN
    result = read_frames({"mast": make_frame({"x": np.nan_to_num(expected, nan=fill_value)})})
    np.testing.assert_allclose(result.frame["x"], expected)
    assert f"{fill_value} in 'x'" in result.log.format_notes(only_data_losses=True)[0]


def test_column_of_one_fill_value_is_empty_and_shows_the_convention(read_frames):
    frame = make_frame({"dew": 999.0, "gust": [99, *make_noise(6, 19)], "heading": [99, *make_noise(105, 19)]})
    assert read_frames({"mast": frame}).frame.count().to_dict() == {"gust": 19, "heading": 20}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", [99, *make_noise(15)]),
        ("x", [*make_noise(15, 1000), 40, 65, 90, 99, 99, 99, 80, 30]),
        ("x", [99] * 150 + [95.5, 97, 98.5]),
        ("x", [999] * 20 + [998.5, 998.2]),
        ("x", [0, 99, 99, 0] * 10),
        ("x", [0, 1, 2, 99] * 10),
        ("x", [*make_noise(15), -9999, -9999, -7999]),
        ("x", [*make_noise(15), 9999, 9999]),
        ("RH", [99] * 30),
        ("humidity", [*make_noise(35), 99, 99, 99]),
        ("air pressure", [999] * 30),
    ],
)
def test_readings_and_rare_codes_are_kept(read_frames, name, values):
    assert list(read_frames({"mast": make_frame({name: values})}).frame[name]) == values


def test_sentinel_values_include_implausible_fill_values():
    assert {99, 999, -7999, -9999} <= set(find_sentinel_values(pd.Series([*make_noise(2), *[99] * 900])))
    assert 99 not in find_sentinel_values(pd.Series(make_noise(35)), "hall %")
    assert 99 not in find_sentinel_values(pd.Series([0.0, 99] * 50))
    assert 999 not in find_sentinel_values(pd.Series(make_noise(1010)))
    assert 99 not in find_sentinel_values(pd.Series(np.arange(200) / 10))  # a cumulative counter


def test_detect_reports_rare_codes_and_fill_values():
    frame = make_frame({"a": make_noise(15, 900), "b": make_noise(2, 900, seed=1)})
    frame.iloc[700:704, 0] = -7999
    frame.iloc[800, 1] = 99
    events = adc.detect(frame, method="spc").events
    assert list(events.loc[events["source"] == "code", "start"]) == list(frame.index[[700, 800]])


def test_float_columns_are_not_copied():
    cells = make_frame(np.random.default_rng(0).normal(size=(50, 3))).add_prefix("x")
    assert np.shares_memory(convert_to_readings(cells, Table(cells, {}), None, ReadLog()).to_numpy(), cells.to_numpy())


@pytest.mark.parametrize(("marker", "value"), [("$STOP$", 0), ("<restart>", 1), ("Logging stopped", NAN)])
def test_runtime_markers_are_no_sensors(read_frames, marker, value):
    frame = make_frame({"tag": ["flow", "level"] * 4 + [marker], "value": [*make_noise(5, 8), value]})
    readings = read_frames({"archive": frame}).frame
    assert list(readings) == ["flow", "level"]
    assert list(readings.index) == list(frame.index[:8])


def test_unit_column_of_a_long_table_may_change_its_prefix(read_frames):
    frame = make_frame({"tag": ["power", "temp"] * 3, "value": [900, 20, 1.25, 21, 950, 22]})
    readings = read_frames({"archive": frame.assign(unit=["W", "°C", "kW", "°C", "W", "°C"])}).frame
    assert list(readings["power"].dropna()) == [900, 1250, 950]


@pytest.mark.parametrize(
    ("stems", "name", "second_mean", "second_start", "expected"),
    [
        (["flow", "pressure"], "value", 300, 195, ["flow_value", "pressure_value"]),
        (["flow", "pressure"], "value", 300, 200, ["flow_value", "pressure_value"]),
        (["flow", "pressure"], "PV", 300, 500, ["flow_PV", "pressure_PV"]),
        (["inlet", "outlet"], "value", 20, 500, ["inlet_value", "outlet_value"]),
        (["flow_2025-02", "2025-03 pressure"], "value", 300, 500, ["flow_value", "pressure_value"]),
        (["FT101", "FT102"], "value", 21, 190, ["FT101_value", "FT102_value"]),
        (["flow_feb", "flow_mar"], "value", 300, 500, ["value"]),
        (["flow_1", "flow_2"], "value", 300, 500, ["value"]),
        (["flow", "flow (2)"], "value", 20, 500, ["value"]),
        (["winter", "summer"], "value", 300, 500, ["value"]),
        (["februar", "maerz"], "value", 20, 200, ["value"]),
        (["download", "export"], "temp", 20, 500, ["temp"]),
    ],
)
def test_files_are_sensors_or_periods(read_frames, stems, name, second_mean, second_start, expected):
    first = make_frame({name: make_noise(20)})
    second = make_frame({name: make_noise(second_mean, seed=1)}).shift(second_start, freq="h")
    frame = read_frames(dict(zip(stems, [first, second], strict=True))).frame
    assert list(frame) == expected
    assert frame.count().sum() == 400


def test_column_names_do_not_depend_on_the_files_present(read_frames):
    flow = make_frame({"value": make_noise(20)})
    files = {"flow_part1": flow[:100], "flow_part2": flow[100:], "pressure_part1": flow.shift(300, freq="h") + 400}
    names = list(read_frames(files).frame)
    assert names == ["flow_value", "pressure_value"]
    assert list(read_frames({"flow_part3": flow}, names).frame) == ["flow_value"]


def test_requested_status_may_be_99_for_a_whole_file(read_frames):
    assert list(read_frames({"day": make_frame({"pump": [99] * 24})}, ["pump"]).frame["pump"]) == [99] * 24


def test_result_can_be_modified_without_changing_the_source(read_frames):
    source = make_frame({"a": make_noise(5), "b": make_noise(7)})
    for result in read_frames({"a": source}), read_files(source, None, ReaderOptions()):
        result.frame.iloc[0, 0] = -1
        assert result.frame.iloc[0, 0] == -1
    assert source.iloc[0, 0] > 0
