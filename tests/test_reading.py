"""`read_sensors` on the formats that loggers and spreadsheets write."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
import warnings
import zipfile
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.data.readers import sources, tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIMES = pd.date_range("2024-03-01 18:00", periods=8, freq="2h", name="time")
FRAME = pd.DataFrame(
    {"flow": [1.5, np.nan, 2.25, 3, 1234.5, -2, 0.125, 7], "level": [10.0, 20, 35, 30, 31, 9, 8, 12]}, TIMES
)
PLAIN_CSV = FRAME.to_csv()
HEADER, *ROWS = PLAIN_CSV.splitlines(keepends=True)
BODY = "".join(ROWS)
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="a.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return adc.read_sensors(path, **options)

    return write_and_read


def assert_frames_equal(frame, expected=FRAME):
    pd.testing.assert_frame_equal(frame, expected, check_freq=False, check_index_type=False, check_column_type=False)


def format_with_times(times, name="time", **options):
    return FRAME.set_axis(pd.Index(times, name=name)).to_csv(**options)


VARIANTS = {
    "plain": PLAIN_CSV,
    "byte-order mark": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "carriage returns": PLAIN_CSV.replace("\n", "\r"),
    "UTF-16": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "vertical bars": PLAIN_CSV.replace(",", "|"),
    "spaces after commas": PLAIN_CSV.replace(",", ", "),
    "aligned": FRAME.reset_index().to_string(index=False),
    "trailing separators": PLAIN_CSV.replace("\n", ",\n"),
    "empty rows": "\n,,\n" + PLAIN_CSV.replace(ROWS[2], ROWS[2] + ",,\n\n") + ",,\n\n",
    "empty first column": "".join("," + line for line in PLAIN_CSV.splitlines(keepends=True)),
    "all quoted": FRAME.to_csv(quoting=1),
    "decimal commas": FRAME.to_csv(sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(decimal=","),
    "thousands": FRAME.to_csv(sep=";", decimal=",").replace("1234", "1.234"),
    "English thousands": PLAIN_CSV.replace("1234.5", '"1,234.5"'),
    "a title": "Pump house 7\n" + PLAIN_CSV,
    "a padded title": "Pump house 7,,\n,,\n" + PLAIN_CSV,
    "Excel's sep line": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "a preamble": "Logger:,LX-200\nSerial:,12345\nStart:,2024-03-01 18:00\n2024-03-05 exported\n\n" + PLAIN_CSV,
    "units": HEADER + "yyyy-mm-dd,l/s,m\n" + BODY,
    "Campbell": '"TOA5","7","CR300"\n' + HEADER + '"TS","l/s","m"\n"","Avg","Avg"\n' + BODY.replace(",,", ',"NAN",'),
    "a footer": PLAIN_CSV + "End of data\nTotal,1247.375,155\n",
    "a repeated header": HEADER + "".join(ROWS[:4]) + HEADER + "".join(ROWS[4:]),
    "full-width digits": PLAIN_CSV.replace("2.25", "\uff12.\uff125"),
    "a word for a missing value": PLAIN_CSV.replace(",,", ",I/O Timeout,"),
    "newest first": HEADER + "".join(ROWS[::-1]),
    "shuffled, with duplicates": HEADER + "".join(ROWS[index] for index in (3, 1, 7, 1, 0, 2, 6, 4, 5, 3)),
    "a counter and names": FRAME.reset_index().assign(room="hall")[["room", "time", "flow", "level"]].to_csv(),
    "units in cells": FRAME.assign(level=FRAME["level"].map("{:g} %".format)).to_csv(),
    "a truncated last line": PLAIN_CSV + "2024-03-02 10:00:00,4",
    "trailing null bytes": PLAIN_CSV + "\0" * 50,
    "an outlying time in 1970": HEADER + "1970-01-01 00:00:00,1,1\n" + BODY,
    "an outlying time in 2099": PLAIN_CSV + "2099-01-01 00:00:00,1,1\n",
    "split date and time": FRAME.assign(Date=TIMES.strftime("%d.%m.%Y"), Time=TIMES.time).to_csv(index=False),
    "year, month, day and hour": FRAME.assign(Year=2024, Month=3, Day=TIMES.day, Hour=TIMES.hour).to_csv(index=False),
    "date and hour": FRAME.assign(Date=TIMES.date, Hour=TIMES.hour).to_csv(index=False),
    "concatenated digits": FRAME.assign(Date=TIMES.strftime("%Y%m%d"), Time=TIMES.strftime("%H%M")).to_csv(index=False),
    "a dotted time of day": FRAME.assign(Date=TIMES.date, Time=TIMES.strftime("%H.%M.%S")).to_csv(index=False),
    "a fraction of a day": FRAME.assign(Date=TIMES.date, Time=TIMES.hour / 24).to_csv(index=False),
    "day of year": FRAME.assign(Year=2024, DOY=TIMES.day_of_year, Hr=TIMES.hour).to_csv(index=False),
    "a meridiem column": FRAME.assign(Date=TIMES.date, Time=TIMES.strftime("%I:%M"), Half=TIMES.strftime("%p")).to_csv(
        index=False
    ),
    "a preamble like a table": "Logger,Minimum,Maximum\n2024-03-01,30 min,7\n" + PLAIN_CSV,
    "a footer with commas": PLAIN_CSV + "Exported by plant 3, area 2, room 1, shift 4\n",
    "Excel serial dates": format_with_times(((TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).round(6)),
    "long": FRAME.stack().rename_axis(["time", "tag"]).rename("value").swaplevel().to_csv(),
    "long, by tag": FRAME.unstack().rename_axis(["what", "when"]).rename("x").to_csv(),
} | {
    time_format: format_with_times(TIMES.strftime(time_format))
    for time_format in (
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%y %H.%M",
        "%H:%M:%S %d/%b/%Y",
        "%d-%b-%y %I:%M %p",
        "%Y/%m/%d %H:%M",
        "%B %d, %Y %H:%M",
        "%a, %d %b %Y %H:%M:%S",
        "%Y%m%d%H%M",
        "%Y%m%dT%H%M%S",
        "%d/%m/%y %H",
        "%Y-%m-%d %H:%M:%S,000",
    )
}
VARIANTS["no time at midnight"] = VARIANTS["%d/%m/%Y %H:%M"].replace(" 00:00", "")


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variants_give_the_same_frame(read_content, variant):
    assert_frames_equal(read_content(VARIANTS[variant]))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zst", "a.zip", "a.xlsx", "a.parquet"])
def test_container_formats_give_the_same_frame(tmp_path, name):
    path = tmp_path / name
    if path.suffix == ".xlsx":
        with pd.ExcelWriter(path) as workbook:
            pd.DataFrame(["Read me"]).to_excel(workbook, sheet_name="notes", header=False, index=False)
            FRAME.to_excel(workbook, sheet_name="data", startrow=2, startcol=1)
    elif path.suffix == ".parquet":
        FRAME.to_parquet(path)
    elif path.suffix == ".zip":
        FRAME.to_csv(path, compression={"method": "zip", "archive_name": "a.csv"})
    else:
        path.write_bytes(COMPRESSORS[path.suffix](PLAIN_CSV.encode()))
    assert_frames_equal(adc.read_sensors(path))
    assert_frames_equal(adc.read_sensors(tmp_path))


@pytest.mark.parametrize(
    ("text", "zone"),
    [
        (format_with_times(TIMES.as_unit("s").asi8), "UTC"),
        (format_with_times(TIMES.as_unit("ms").asi8, "ts"), "UTC"),
        (format_with_times(TIMES.strftime("%Y-%m-%dT%H:%MZ")), "UTC"),
        (format_with_times(TIMES.strftime("%Y-%m-%d %H:%M:%S-05:00")), "-05:00"),
        (format_with_times(TIMES, "Date Time, GMT+05:30"), "+05:30"),
    ],
)
def test_utc_offset_is_preserved(read_content, text, zone):
    frame = read_content(text)
    assert_frames_equal(frame.tz_convert("UTC"), FRAME.tz_localize(zone).tz_convert("UTC"))
    assert frame.index[0].hour == 18


@pytest.mark.parametrize("step", ["1h", "20min"])
@pytest.mark.parametrize("direction", [1, -1])
def test_repeated_dst_hour_is_kept_with_offsets_or_time_zone_and_otherwise_averaged(read_content, step, direction):
    times = pd.date_range("2024-10-26 12:00", "2024-10-27 12:00", freq=step, tz="Europe/Berlin", name="time")
    frame = pd.DataFrame({"flow": np.arange(len(times)) ** 2.0}, times)
    local = frame.tz_localize(None)
    assert_frames_equal(read_content(frame[::direction].to_csv()), frame.tz_convert("UTC"))
    assert_frames_equal(read_content(local[::direction].to_csv(), time_zone="Europe/Berlin"), frame)
    with pytest.warns(UserWarning, match="time_zone"):
        assert_frames_equal(read_content(local[::direction].to_csv()), local.groupby(level=0).mean())


@given(
    st.datetimes(pd.Timestamp("1995"), pd.Timestamp("2040")),
    st.sampled_from(["10min", "1h", "6h"]),
    st.booleans(),
    st.booleans(),
)
def test_date_order_is_inferred_from_three_days(tmp_path_factory, start, step, is_day_first, has_short_year):
    row_count = pd.Timedelta("3D") // pd.Timedelta(step)
    times = pd.date_range(pd.Timestamp(start).floor("min"), periods=row_count, freq=step)
    day_and_month = "%d/%m" if is_day_first else "%m/%d"
    year = "%y" if has_short_year else "%Y"
    path = tmp_path_factory.mktemp("dates") / "a.csv"
    pd.DataFrame({"flow": 0.5}, times.strftime(f"{day_and_month}/{year} %H:%M")).to_csv(path)
    assert list(adc.read_sensors(path).index) == list(times)


def test_single_day_needs_date_order_or_another_file(read_content, tmp_path):
    one_day = FRAME[3:].to_csv(date_format="%d/%m/%Y %H:%M")
    with pytest.raises(ValueError, match="date_order"):
        read_content(one_day)
    assert_frames_equal(read_content(one_day, date_order="dmy"), FRAME[3:])
    (tmp_path / "b.csv").write_text(FRAME[:5].to_csv(date_format="%d/%m/%Y %H:%M"))
    assert_frames_equal(adc.read_sensors(tmp_path))


def test_missing_header_or_times_get_placeholders(read_content):
    assert_frames_equal(read_content(BODY), FRAME.set_axis(["column 2", "column 3"], axis=1))
    seconds = pd.date_range("2000", periods=8, freq="s", name="time")
    assert_frames_equal(read_content(FRAME.to_csv(index=False)), FRAME.set_axis(seconds))
    assert_frames_equal(read_content(FRAME["level"].to_csv(index=False)), FRAME[["level"]].set_axis(seconds))
    assert_frames_equal(read_content(format_with_times(np.arange(8) * 1000, "Time (ms)")), FRAME.set_axis(seconds))
    assert (read_content(format_with_times(TIMES.time)).index.diff()[1:] == "2h").all()
    assert "no time column" in read_content(FRAME.to_csv(index=False)).attrs["notes"]


def test_boolean_words_become_numbers_and_every_data_loss_is_reported(read_content):
    frame = FRAME.assign(pump=["ON", "off"] * 4, remark="fine", spare=None, level=["<5", *FRAME["level"][1:]])
    with pytest.warns(UserWarning) as caught_warnings:
        readings = read_content(frame.to_csv() + "garbled\n2099-01-01,1,1,ON,,\n2024-03-02 1")
    assert list(readings["pump"]) == [1, 0] * 4
    assert list(readings) == ["flow", "level", "pump"]
    for expected in ("'remark'", "'spare'", "'<5'", "garbled", "2099-01-01", "truncated"):
        assert expected in str(caught_warnings[0].message)
        assert expected in readings.attrs["notes"]
    with warnings.catch_warnings(action="error"):
        assert read_content(PLAIN_CSV).attrs["notes"] == ""


def test_decimal_comma_and_word_after_the_sample_are_parsed(read_content):
    frame = pd.DataFrame(
        {"a": np.arange(3000.0) % 7, "b": 5.0}, pd.date_range("2024", periods=3000, freq="h", name="time")
    )
    frame.iloc[2500] = [2.5, np.nan]
    assert_frames_equal(read_content(frame.to_csv(sep=";", decimal=",", float_format="%g", na_rep="Störung")), frame)


@pytest.mark.parametrize("block_bytes", [64, 100])
def test_result_does_not_depend_on_the_block_size(read_content, monkeypatch, block_bytes):
    monkeypatch.setattr(tables, "BLOCK_BYTES", block_bytes)
    for variant in ("empty rows", "all quoted", "thousands", "a repeated header", "a footer", "aligned"):
        assert_frames_equal(read_content(VARIANTS[variant]))
    assert_frames_equal(read_content(FRAME.assign(remark="two\nlines").to_csv()))
    with pytest.raises(ValueError, match="line 1510 has more"):
        read_content(PLAIN_CSV + ROWS[0] * 1500 + "2024-03-03 00:00,1,2,3\n" + ROWS[0])


def test_long_table_is_pivoted_without_its_bad_quality_values(read_content):
    templates = ["T1;{};1,5;°C;Good", "P1;{};ON;;Good", "T1;{};0;°C;Bad", "P1;{};OFF;;Good", "T1;{};2,5;°C;Good"]
    lines = [template.format(time) for template, time in zip(templates, TIMES[:5], strict=True)]
    text = "\n".join(["TagName;Timestamp;Value;Unit;Quality", *lines])
    nan = np.nan
    expected = pd.DataFrame({"T1": [1.5, nan, nan, nan, 2.5], "P1": [nan, 1, nan, 0, nan]}, TIMES[:5])
    assert_frames_equal(read_content(text), expected)


@pytest.mark.parametrize("header", ["entity_id,last_changed,state", "VarName,TimeString,VarValue", "host,time,value"])
def test_alternating_tags_become_separate_columns(read_content, header):
    readings = [("a", 80.5), ("b", 5.5)] * 4
    lines = [f"{tag},{time},{value}" for (tag, value), time in zip(readings, TIMES, strict=True)]
    expected = pd.DataFrame({"a": [80.5, np.nan] * 4, "b": [np.nan, 5.5] * 4}, TIMES)
    assert_frames_equal(read_content("\n".join([header, *lines])), expected)


def test_wide_table_is_not_split_by_a_tag_like_column(read_content):
    assert_frames_equal(read_content(FRAME.assign(Name=["early shift"] * 4 + ["late shift"] * 4).to_csv()))
    frame = FRAME.assign(Signal=[-60, -61] * 4).rename(columns={"flow": "Value"})
    assert list(read_content(frame.to_csv())) == ["Value", "level", "Signal"]


def test_each_sensor_may_have_its_own_time_column(read_content):
    shifted_level = FRAME["level"].shift(7, freq="min")
    pairs = pd.concat([FRAME["flow"].reset_index(), shifted_level.reset_index()], axis=1)
    assert_frames_equal(
        read_content(pairs.to_csv(index=False)), pd.concat([FRAME["flow"], shifted_level], axis=1, sort=True)
    )


def test_repeated_names_are_prefixed_with_the_row_above(read_content):
    rooms = pd.concat([FRAME, FRAME], axis=1).to_csv()
    assert list(read_content(",hall,,nave,\n" + rooms)) == ["hall flow", "hall level", "nave flow", "nave level"]


def test_dates_without_a_time_of_day_are_read(read_content):
    days = pd.date_range("2024-03-01", periods=8, name="time")
    assert_frames_equal(read_content(format_with_times(days)), FRAME.set_axis(days))


@pytest.mark.parametrize("time_format", ["%d/%m/%Y %H:%M", "%H:%M"])
def test_daily_files_are_merged(tmp_path, time_format):
    times = pd.date_range("2024-03-01", periods=72, freq="h", name="time")
    expected = pd.DataFrame({"flow": np.arange(72) % 7 / 2}, times)
    for date, daily_frame in expected.groupby(times.date):
        daily_frame.to_csv(tmp_path / f"{date}.csv", date_format=time_format)
    assert_frames_equal(adc.read_sensors(tmp_path), expected)


def test_line_truncated_inside_a_zero_padded_number_is_dropped(read_content):
    assert_frames_equal(read_content(FRAME.to_csv(float_format="%.3f") + "2024-03-02 10:00:00,4.000,1"))
    unpadded = FRAME.assign(level=[1.25] * 7 + [1.5])
    assert_frames_equal(read_content(unpadded.to_csv().rstrip()), unpadded)


def test_tag_column_prefixes_several_value_columns(read_content):
    both = pd.concat({"hall": FRAME, "attic": FRAME + 1}, names=["Transmitter"])
    assert_frames_equal(
        read_content(both.to_csv()), pd.concat([FRAME.add_prefix("hall "), (FRAME + 1).add_prefix("attic ")], axis=1)
    )


@pytest.mark.parametrize(("name", "step"), [("Millitm", "250ms"), ("Millitm", "2125ms"), ("ms", "250ms")])
def test_millisecond_column_is_added_to_the_time(read_content, name, step):
    times = pd.date_range("2024-03-01 18:00", periods=len(FRAME), freq=step, name="time")
    text = FRAME.assign(**{name: times.microsecond // 1000}).set_axis(times.floor("s")).to_csv()
    assert_frames_equal(read_content(text), FRAME.set_axis(times))


def test_sensor_named_ms_is_kept_as_a_column(read_content):
    frame = FRAME.assign(ms=FRAME["level"])
    assert_frames_equal(read_content(frame.to_csv()), frame)


def test_state_column_beside_other_measurements_is_not_the_value_column(read_content):
    wide = FRAME.assign(State=np.arange(len(FRAME)) // 7 % 2 * 1.0)
    both = pd.concat([wide.assign(device="hall"), (wide + 1).assign(device="attic")])
    assert_frames_equal(
        read_content(both.to_csv()), pd.concat([wide.add_prefix("hall "), (wide + 1).add_prefix("attic ")], axis=1)
    )


@pytest.mark.parametrize("location", ["outside", "out", "main", "deck"])
def test_prefix_drops_the_month_but_not_a_word_that_starts_like_one(tmp_path, location):
    FRAME.to_csv(tmp_path / f"hall_{location}_March_2024.csv")
    (FRAME + 1).to_csv(tmp_path / "hall_inside_March_2024.csv")
    expected = pd.concat([(FRAME + 1).add_prefix("hall_inside_"), FRAME.add_prefix(f"hall_{location}_")], axis=1)
    assert_frames_equal(adc.read_sensors(tmp_path)[list(expected)], expected)


def test_overlapping_months_are_merged_and_different_probes_are_prefixed(tmp_path):
    times = pd.date_range("2024-01-01", "2024-04-05", freq="h", name="time")
    frame = pd.DataFrame(np.random.default_rng(0).normal(20, 3, (len(times), 2)).round(2), times, ["T", "RH"])
    (tmp_path / "months").mkdir()
    (tmp_path / "probes").mkdir()
    frame[:"2024-02-05"].to_csv(tmp_path / "months" / "1.csv")
    frame["2024-02-01":"2024-03-05"][["RH", "T"]].to_csv(tmp_path / "months" / "2.csv", sep=";", decimal=",")
    frame["2024-03-01":].to_excel(tmp_path / "months" / "3.xlsx")
    (tmp_path / "months" / "readme.txt").write_text("Ask the caretaker.")
    with pytest.warns(UserWarning, match=r"readme\.txt: not read"):
        assert_frames_equal(adc.read_sensors(tmp_path / "months"), frame)
    for probe, probe_frame in {"hall": frame, "nave": frame + 1}.items():
        probe_frame[:"2024-01-31"].to_csv(tmp_path / "probes" / f"{probe}_jan.csv")
        probe_frame["2024-02-01":].to_csv(tmp_path / "probes" / f"{probe}_2024-02.csv")
    assert_frames_equal(
        adc.read_sensors(tmp_path / "probes"),
        pd.concat([frame.add_prefix("hall_"), (frame + 1).add_prefix("nave_")], axis=1),
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (format_with_times(TIMES.strftime("%j of %Y at %Hh")), {"time_format": "%j of %Y at %Hh"}),
        ("when,this,that\n" + PLAIN_CSV, {"skip_lines": [1]}),
        (
            FRAME.assign(sent=TIMES + pd.Timedelta("1D")).reset_index().iloc[:, [3, 0, 1, 2]].to_csv(index=False),
            {"time_column": "time"},
        ),
        (("Здание\n" + PLAIN_CSV).encode("cp1251"), {"encoding": "cp1251"}),
    ],
)
def test_options_override_inference(read_content, text, options):
    assert_frames_equal(read_content(text, **options))


def test_special_repeated_and_numeric_column_names_are_preserved(read_content):
    names = ["Außen, °C; max", "=SUM(A1)"]
    assert list(read_content(FRAME.set_axis(names, axis=1).to_csv(sep=";").encode("cp1252"))) == names
    assert list(read_content(PLAIN_CSV.replace("level", "flow"))) == ["flow", "flow (2)"]
    assert list(read_content(PLAIN_CSV.replace("flow", "101").replace("level", "102"))) == ["101", "102"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "no readings"),
        (np.random.default_rng(0).bytes(5000), "not a text table"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" * 9, "not a text table"),
        (FRAME.assign(flow="a", level="b").to_csv(), "no column holds readings"),
        (PLAIN_CSV.replace(".", ","), "more cells"),
        (PLAIN_CSV.replace("1.5", '"1,5"'), "decimal mark"),
        ('time,x\n2024-03-01 00:00,"1,234"\n2024-03-01 01:00,"2,345"\n', "decimal"),
        (PLAIN_CSV + ROWS[0] * 1500 + "2024-03-03 00:00,1,2,3\n", "line 1510"),
        (PLAIN_CSV + ROWS[0] * 1500 + '"2024-03-03\n' + ROWS[0], "quote"),
        (FRAME.assign(Date=TIMES.date).to_csv(index=False), "completes the time"),
        (format_with_times(["2024-11-03", "2024-12-03", *(f"{day}/03/2024" for day in range(13, 19))]), "swapped"),
        (PLAIN_CSV + "time,level,flow\n" + BODY.replace("2024-03", "2024-04"), "second header"),
        (format_with_times(TIMES.strftime("week %W, hour %H")), "time_format"),
        (PLAIN_CSV.replace(":00,1.5", ":00Z,1.5"), "offset"),
        ("time," + ",".join(map(str, range(6000))) + "\n", "limit of 5,000 columns"),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_invalid_or_ambiguous_file_raises_with_its_cause(read_content, text, message):
    with pytest.raises(ValueError, match=message):
        read_content(text)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.parquet", "a.csv.xz", "a.csv.bz2", "a.csv.zst"])
@pytest.mark.parametrize(
    "content", [gzip.compress(PLAIN_CSV.encode())[:-20], b"", PLAIN_CSV.encode()], ids=["truncated", "empty", "text"]
)
def test_damaged_container_raises_with_its_file_name(read_content, name, content):
    with pytest.raises(ValueError, match=name.partition(".")[0] + r"\."):
        read_content(content, name)


def test_workbook_is_recognized_by_its_content(read_content):
    assert_frames_equal(read_content(PLAIN_CSV.replace(",", "\t"), "a.xls"))
    with pytest.raises(ValueError, match="damaged"):
        read_content(b"PK\x03\x04\x14\0\0\0" * 20, "a.xlsx")


def test_file_over_the_size_limit_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(5 * 10**9)
    with pytest.raises(ValueError, match="limit of 4 GB"):
        adc.read_sensors(tmp_path / "huge.csv")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_decompression_stops_at_the_size_limit(read_content, monkeypatch, suffix):
    monkeypatch.setattr(sources, "MAX_BYTES", 10**5)
    monkeypatch.setattr(sources, "DECOMPRESSION_CHUNK_BYTES", 10**4)
    content = COMPRESSORS[suffix](PLAIN_CSV.encode() * 10_000)
    assert len(content) < 10**5
    # Decompressing to the end would report the truncation instead.
    with pytest.raises(ValueError, match="over the limit"):
        read_content(content[:-4], f"a.csv{suffix}")


@pytest.mark.parametrize("is_nested", [False, True])
def test_size_limit_applies_to_the_total_of_a_zip_archive(tmp_path, monkeypatch, is_nested):
    monkeypatch.setattr(sources, "MAX_BYTES", 10**5)
    content = PLAIN_CSV.encode() * 200
    assert len(content) < 10**5 < 3 * len(content)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for stem in "abc":
            if is_nested:
                archive.writestr(f"{stem}.csv.gz", gzip.compress(content))
            else:
                archive.writestr(f"{stem}.csv", content)
    with pytest.raises(ValueError, match="over the limit"):
        adc.read_sensors(tmp_path / "bomb.zip")


@pytest.mark.parametrize(
    "options", [{"decimals": ","}, {"date_order": "day"}, {"time_zone": "Mars"}, {"encoding": "x"}]
)
def test_invalid_option_is_named_in_the_error(read_content, options):
    (name,) = options
    with pytest.raises(ValueError, match=name):
        read_content(PLAIN_CSV, **options)


def test_reader_options_import_neither_numpy_nor_pandas():
    code = "import sys, ad_companion.data.readers.options; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pandas"} & set(modules)


def test_real_exports_match_their_expected_values():
    directory = Path(os.environ.get("AD_COMPANION_DATA", "absent")).parent / "formats"
    if not (directory / "expected.json").is_file():
        pytest.skip("there are no real exports beside AD_COMPANION_DATA")
    for name, expected in json.loads((directory / "expected.json").read_text(encoding="utf-8")).items():
        frame = adc.read_sensors(directory / name)
        columns = [column.strip() for column in expected["value_columns"]]
        assert len(frame) == expected["rows"]
        assert frame.shape[1] == len(columns) - expected.get("all_bad_columns", 0)
        assert [str(time) for time in frame.index[[0, -1]]] == [expected["first_time"], expected["last_time"]]
        frame = frame.reindex(columns=columns)
        assert frame.isna().sum(axis=None) == expected["missing_cells"]
        np.testing.assert_allclose(frame.iloc[[0, -1], :6], [expected["first_row"], expected["last_row"]])
