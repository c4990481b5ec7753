"""Invented exports in the layouts of other kinds of instrument. Each is read right, or refused with its cause."""

import numpy as np
import pandas as pd
import pytest

import ad_companion as adc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIMES = pd.date_range("2023-10-14 20:00", periods=120, freq="15min")
VALUES = np.random.default_rng(0).normal([21, 48], [2, 5], (len(TIMES), 2)).round(1)


def format_rows(template):
    rows = zip(TIMES, VALUES, strict=True)
    return "".join(template.format(t=time, a=a, b=b, n=index + 1) + "\n" for index, (time, (a, b)) in enumerate(rows))


def format_day_rows():
    """Return one row for each day, with a column for each quarter of an hour."""
    days = pd.Series(VALUES[:, 0], [TIMES.strftime("%Y-%m-%d"), TIMES.strftime("%H:%M")]).unstack()
    return days.to_csv(index_label="Date")


# The text, and the names of its two sensors.
READABLE = {
    "stream gauge with a row of field widths": (
        "# Provisional data\n# Site 0451\n#\nagency\tsite_no\tdatetime\ttz_cd\tstage\tstage_cd\tflow\tflow_cd\n"
        "5s\t15s\t20d\t6s\t14n\t10s\t14n\t10s\n" + format_rows("WTR\tS0451\t{t:%Y-%m-%d %H:%M}\tEST\t{a}\tP\t{b}\tP"),
        ["stage", "flow"],
    ),
    "scanner with an alarm column after each channel": (
        "Name:,Bench\nAcquisition Date:,10/14/2023 20:00:00\nTotal Channels:,2\nChannel,Name,Function,Range\n"
        "101,Oven,Temp,None\n102,Wall,Temp,None\nScan Control:,Start Action:,Immediately\n"
        "Scan,Time,101 <Oven> (C),Alarm 101,102 <Wall> (C),Alarm 102\n"
        + format_rows("{n},{t:%m/%d/%Y %H:%M:%S}:000,{a},0,{b},0"),
        ["101 <Oven> (C)", "102 <Wall> (C)"],
    ),
    "chart recorder with a table of amplifier settings": (
        "Model,R-20\nSampling interval,15min\nTotal data points,120\nAMP settings\nCH,Signal name,Input,Range\n"
        "CH1,Bath,TEMP,TC_K\nCH2,Lid,TEMP,TC_K\nData\nNumber,Date&Time,ms,CH1,CH2,Alarm1-10\nNO.,Time,ms,degC,degC,A12\n"
        + format_rows("{n},{t:%Y/%m/%d %H:%M:%S},0,+ {a},+ {b},LLLL"),
        ["CH1", "CH2"],
    ),
    "database export with annotation rows": (
        "#group,false,false,false,true\n#datatype,string,dateTime:RFC3339,double,string\n#default,_result,,,\n"
        ",result,_time,_value,_field\n"
        + format_rows(",,{t:%Y-%m-%dT%H:%M:%S}Z,{a},air")
        + format_rows(",,{t:%Y-%m-%dT%H:%M:%S}Z,{b},damp"),
        ["air", "damp"],
    ),
    "performance counters with blank first values": (
        '"(PDH-CSV 4.0) (UTC)(0)","\\\\HOST\\Fan(1)\\Speed","\\\\HOST\\Fan(2)\\Speed"\n'
        + format_rows('"{t:%m/%d/%Y %H:%M:%S}.000","{a}","{b}"'),
        ["\\\\HOST\\Fan(1)\\Speed", "\\\\HOST\\Fan(2)\\Speed"],
    ),
    "weather service with an end-of-record column": (
        "STATION_ID;MESS_DATUM;  QN;TT_10;RF_10;eor\n" + format_rows("       73;{t:%Y%m%d%H%M};    3;  {a};  {b};eor"),
        ["TT_10", "RF_10"],
    ),
    "inverter with a separator hint and three header rows": (
        "sep=;\nVersion CSV1|Tool SE|Linebreaks CR/LF|Delimiter semicolon\n\n;SN: 2100;SN: 2101\n;Analog;Analog\n"
        ";East;West\ndd.MM.yyyy HH:mm:ss;kW;kW\n" + format_rows("{t:%d.%m.%Y %H:%M:%S};{a};{b}"),
        ["East", "West"],
    ),
    "thermometer with a unit column after each value": (
        "Place\tDate\tTime\tValue\tUnit\tValue\tUnit\n"
        + format_rows("{n}\t{t:%Y/%m/%d}\t{t:%H:%M:%S}\t{a:07.1f}\tDEGREE C\t{b:07.1f}\t%RH"),
        ["Value", "Value (2)"],
    ),
    "console with a two-row header in fixed columns": (
        "                   Temp    Out\nDate      Time     Out     Hum\n------------------------------\n"
        + format_rows("{t:%m/%d/%y}  {t:%H:%M}   {a:5.1f}   {b:5.1f}"),
        ["Out", "Hum"],
    ),
    "cold-chain logger with a serial number in its first row": (
        "Truck 7,Time,Celsius(°C),Humidity(%rh),Serial Number\n"
        + format_rows("{n},{t:%Y-%m-%d %H:%M:%S},{a},{b}").replace("\n", ",010042\n", 1),
        ["Celsius(°C)", "Humidity(%rh)"],
    ),
}
# The text, and a part of the message.
UNREADABLE = {
    "meter with a row for each day": (format_day_rows(), "column for each time of day"),
    "serial monitor with labeled values": (format_rows("{t:%Y-%m-%d %H:%M:%S} -> temp={a} hum={b}"), "readings"),
    "logger that writes the time once for each block": (
        "Time,A,B\n"
        + "".join(
            line if index % 10 == 0 else line[16:]
            for index, line in enumerate(format_rows("{t:%Y-%m-%d %H:%M},{a},{b}").splitlines(True))
        ),
        "line 3",
    ),
    "logger with more rows than timestamps": ("Time,A,B\n" + format_rows("{t:%Y-%m-%d %H}:00,{a},{b}"), "line 3"),
}


@pytest.mark.parametrize(("text", "names"), READABLE.values(), ids=READABLE)
def test_the_export_is_read(text, names, tmp_path):
    (tmp_path / "export.txt").write_text(text, encoding="utf-8")
    frame = adc.read_sensors(tmp_path / "export.txt")
    assert list(frame.index.tz_localize(None)) == list(TIMES)
    np.testing.assert_array_equal(frame[names], VALUES)
    assert (frame.drop(columns=names).nunique() <= 1).all()


@pytest.mark.parametrize(("text", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_the_export_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "export.txt").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        adc.read_sensors(tmp_path / "export.txt")


def test_the_option_that_the_refusal_names_averages_the_rows(tmp_path):
    (tmp_path / "export.txt").write_text(UNREADABLE["logger with more rows than timestamps"][0], encoding="utf-8")
    with pytest.raises(ValueError, match="average_duplicates"):
        adc.read_sensors(tmp_path / "export.txt")
    frame = adc.read_sensors(tmp_path / "export.txt", average_duplicates=True)
    np.testing.assert_allclose(frame, VALUES.reshape(-1, 4, 2).mean(axis=1))


def test_a_frame_whose_rows_mostly_lack_a_time_is_refused():
    frame = pd.DataFrame(VALUES, columns=["A", "B"]).assign(time=TIMES.where(np.arange(len(TIMES)) % 10 == 0))
    with pytest.raises(ValueError, match="108 of 120 rows have readings but no valid time in 'time', from row 2"):
        adc.detect(frame)


def test_keep_fill_values_reads_a_repeated_999(tmp_path):
    pd.DataFrame(np.where(VALUES > 52, 999, VALUES), TIMES, ["A", "B"]).to_csv(tmp_path / "export.csv")
    assert adc.read_sensors(tmp_path / "export.csv")["B"].max() <= 52
    assert adc.read_sensors(tmp_path / "export.csv", keep_fill_values=True)["B"].max() == 999


def test_a_column_that_repeats_the_time_is_a_sensor_only_on_request(tmp_path):
    pd.DataFrame({"A": VALUES[:, 0], "Hour": TIMES.hour}, TIMES).to_csv(tmp_path / "export.csv")
    assert list(adc.read_sensors(tmp_path / "export.csv")) == ["A"]
    assert list(adc.read_sensors(tmp_path / "export.csv", ["Hour"])["Hour"]) == list(TIMES.hour)
