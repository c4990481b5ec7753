"""Finding the table and its names in a text file, and accounting for every line."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.data.readers import tables
from ad_companion.data.readers.log import ReadLog
from ad_companion.data.readers.options import ReaderOptions
from ad_companion.data.readers.sources import convert_to_utf8

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = ["time", "flow", "level"]


def make_values(row_count):
    return [[1.25 + index % 7, 30.5 + index * 5 % 11] for index in range(row_count)]


def make_rows(row_count, separator=",", time_format="%Y-%m-%d %H:%M:%S"):
    times = pd.date_range("2024-03-01", periods=row_count, freq="10min").strftime(time_format)
    rows = zip(times, make_values(row_count), strict=True)
    return [separator.join([time, *map(str, values)]) for time, values in rows]


def parse_lines(lines, log=None, line_end="\n", **options):
    log = log or ReadLog()
    content = convert_to_utf8((line_end.join(lines) + line_end).encode(), None, log)
    return tables.parse_text_table(content, ReaderOptions(**options), log)


def assert_readings(table, row_count, names=("flow", "level")):
    assert table.cells[list(names)].to_numpy().tolist() == make_values(row_count)


CHANNEL_BLOCKS = ["[Input 1]", " Label =flow", " Unit =l/s", "[Input 2]", " Label =level", " Unit =m"]
HEADERS = {
    "a commented header": (["# time,flow,level"], ","),
    "a commented setting above the header": (["# Start time = 1 March, by night, shift b", "time,flow,level"], ","),
    "a commented setting below the header": (["time,flow,level", "# time base = crystal, fast, locked"], ","),
    "commented names and units": (["#date time flow level", "#utc utc l/s m"], " "),
    "a spaced comment marker": (["% A weir in the north", "% time flow level"], " "),
    "a labelled list": (["#Version: 1.0", "#Fields: date time flow level"], " "),
    "underlined names": (["Date        Time  flow  level", "----------  ----  ----  -----"], " "),
    "settings above a marker": (["Time source\tquartz\tradio", "***Header ends***", "when\tflow\tlevel"], "\t"),
    "a row of dates": (["Date;2024-03-01;2024-03-01", "Gain;1.5;2.5", "when;flow;level"], ";"),
    "channel blocks": (["Dump of a logger", *CHANNEL_BLOCKS, "[Data]", "17"], " "),
    "repeated channel blocks": ([*CHANNEL_BLOCKS, *CHANNEL_BLOCKS], ";"),
    "numbered settings": (["Site name: weir", "Channel 1 name: flow", "Channel 2 name: level"], ","),
    "names above many remarks": (["time,flow,level", *["checked by the operator"] * 30], ","),
    "a preamble longer than the sample": ([*[f"Setting {n}: {n}" for n in range(900)], "time,flow,level"], ","),
    "one name for the date and the time": (["Timestamp flow level"], " "),
    "padded dates in the preamble": (["2024-02-01,,", "2024-02-02,,", "time,flow,level"], ","),
}


@pytest.mark.parametrize("row_count", [2, 1500])
@pytest.mark.parametrize("case", HEADERS)
def test_names_are_found(case, row_count):
    header, separator = HEADERS[case]
    assert_readings(parse_lines(header + make_rows(row_count, separator)), row_count)


@pytest.mark.parametrize(
    ("preamble", "separator"),
    [
        (["# time base = crystal, fast, locked"], ","),
        (["Operator:,night,shift"], ","),
        (["Serial,1234,5678"], ","),
        (["Dump of a logger", "Mode=fast", "Range=wide", "Gain=2", "[Data]", "9"], " "),
        (["[Input 1]", "Label=flow"], ","),
    ],
)
def test_a_line_that_is_no_header_names_nothing(preamble, separator):
    table = parse_lines(preamble + make_rows(9, separator))
    assert all(name.startswith("column ") for name in table.cells)
    assert_readings(table, 9, table.cells.columns[-2:])


@pytest.mark.parametrize(
    ("header", "separator", "expected"),
    [
        (["time,flow,level", ",,m3/h"], ",", {"level": "m3/h"}),
        (["time,flow,level", ",kWh,"], ",", {"flow": "kWh"}),
        (["Y unit\tl/s\tm", "***End***", "time\tflow\tlevel"], "\t", {"flow": "l/s", "level": "m"}),
        (["time,flow,level", ",Avg,Max"], ",", {}),
        (CHANNEL_BLOCKS, " ", {"flow": "l/s", "level": "m"}),
    ],
)
def test_units_are_found(header, separator, expected):
    table = parse_lines(header + make_rows(5, separator))
    assert_readings(table, 5)
    assert table.units == expected


@pytest.mark.parametrize("row", ["Time  Inlet flow  Tank level", "Time flow (l/s) level (m)"])
def test_names_with_spaces_are_aligned_between_spaces(row):
    table = parse_lines([row, *make_rows(5, " ")])
    assert " ".join(table.cells.columns[-2:]) == " ".join(row.split()[1:])
    assert_readings(table, 5, table.cells.columns[-2:])


def test_unnamed_row_labels_do_not_shift_the_names():
    rows = [f"{index};{row}" for index, row in enumerate(make_rows(5, ";"))]
    assert_readings(parse_lines(["time;flow;level", *rows]), 5)


@pytest.mark.parametrize("has_x_values", [False, True])
def test_header_lines_of_each_segment_are_not_readings(has_x_values):
    header = ["Count\t3\t3", "Step\t0.5\t0.5", "Origin\t0.000000000\t0.000000000", "***End***", "X\tflow\tlevel"]
    rows = [f"{index if has_x_values else ''}\t{flow}\t{level}" for index, (flow, level) in enumerate(make_values(6))]
    table = parse_lines(header + rows[:3] + header + rows[3:])
    assert_readings(table, 6)
    assert ["Step", "0.5", "0.5"] in table.preamble


MESSAGES = [
    "Power restored",
    '"Restart at 240301 101500"',
    "Alarm{0}42",
    "Door open{0}{0}",
    "2024-03-01 00:05:00{0}Door ajar",
    "2024-03-01 00:05:00{0}Battery{0}is{0}low{0}at{0}11",
    "Written by plant 3{0} area 2{0} room 1{0} shift 4",
]


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("message", MESSAGES)
def test_messages_that_outnumber_the_rows_are_dropped(message, separator):
    messages = [message.format(separator)] * 5
    lines = [separator.join(NAMES), *(line for row in make_rows(6, separator) for line in [row, *messages])]
    log = ReadLog()
    assert_readings(parse_lines(lines, log), 6)
    assert "dropped 30 lines" in log.format_notes(only_data_losses=True)[0]


@pytest.mark.parametrize("row_count", [3, 3000])
@pytest.mark.parametrize(
    "footer", [["End,of,the,data,file"], ["Count,30,,,,"], ["Min,1.25,30.5", "Max,7.25,40.5", "Mean,4.0,35.0"]]
)
@pytest.mark.parametrize("has_times", [False, True])
def test_footer_is_dropped(footer, row_count, has_times):
    rows = make_rows(row_count, time_format="%Y-%m-%d %H:%M" if has_times else "%j%H%M")
    assert_readings(parse_lines(["time,flow,level", *rows, *footer]), row_count)


def test_last_system_row_of_a_long_table_is_dropped():
    table = parse_lines(["tag,time,flow,level", *(f"pump,{row}" for row in make_rows(9)), '"$ROWS$",9,,,,'])
    assert_readings(table, 9)


def test_failed_first_reading_of_a_table_without_times_keeps_its_row():
    table = parse_lines(["flow,level", "1.5,2.5", "1.5,3.5", "Overrange,4.5", "1.5,5.5"])
    assert list(table.cells["level"]) == [2.5, 3.5, 4.5, 5.5]


@pytest.mark.parametrize("row_count", [12, 3000])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
@pytest.mark.parametrize("template", ["{},7", "{},7,8,9", "{},remark", "x,{}"])
def test_data_row_with_too_many_cells_is_an_error_with_its_line(template, fraction, row_count):
    rows = make_rows(row_count)
    index = max(int(fraction * row_count), template.startswith("x"))
    rows[index] = template.format(rows[index])
    with pytest.raises(ValueError, match=f"line {index + 2} has more cells"):
        parse_lines(["time,flow,level", *rows])
    assert len(parse_lines(["time,flow,level", *rows], skip_lines=[index + 2]).cells) == row_count - 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["time,flow,level", *make_rows(300), *make_rows(100, ";")], "100 lines from line 302"),
        (["time,flow,level", *make_rows(100, ";"), *make_rows(300)], "from line 2"),
        (["time,flow,level", *make_rows(3), "time,level,flow", *make_rows(30)], "line 5 is a second header"),
        (["time,flow,level", *make_rows(3000), "Date,rain,wind", *make_rows(30)], "line 3002 is a second header"),
        ([*make_rows(3), "time,flow,level", *make_rows(30)], "line 4 looks like a header.*header_line"),
        (["Time inlet flow tank level", *make_rows(9, " ")], "line 1 has 5 names.*header_line"),
        (["flow", "1,5", "2,25", "3,75"], "decimal commas"),
        (
            ["time,flow,note", *(f'{row},"a'.replace(",30.5", "") for row in make_rows(1)), *make_rows(9)],
            "line 2|quote",
        ),
        (
            ["time flow level", "08:00   1.5   2.5", "08:10         2.5", "08:20   1.5   2.5"],
            "line 3 has a blank cell",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layout_that_does_not_account_for_the_file_is_an_error(lines, message):
    with pytest.raises(ValueError, match=message):
        parse_lines(lines)


def test_stray_quotes_do_not_swallow_rows():
    rows = [f"{row},fine" for row in make_rows(3000)]
    rows[1000] = rows[1000].replace("fine", '"open')
    rows[1010] = rows[1010].replace("fine", 'pipe 2"')
    with pytest.raises(ValueError, match="quote on line 1002"):
        parse_lines(["time,flow,level,note", *rows])


def test_header_line_selects_the_names():
    assert_readings(parse_lines([*make_rows(3), "time,flow,level", *make_rows(30)], header_line=4), 30)
    assert_readings(parse_lines(["x,flow,level", "time,a,b", *make_rows(3)], header_line=1), 3)
    assert list(parse_lines(["Logger,LX,fast", *make_rows(3)], header_line=0).cells)[1:] == ["column 2", "column 3"]
    for header_line in 2, 99:
        with pytest.raises(ValueError, match=f"header_line is {header_line}"):
            parse_lines(["time,flow,level", "", *make_rows(3)], header_line=header_line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("kept_before", "skipped_after", "lost_indices"),
    [(0, 0, [4]), (27, 0, [4]), (27, 2, [4, 5]), (0, 22, [4, 5]), (27, 99, [4, 5])],
)
def test_null_bytes_lose_only_the_cut_lines(tmp_path, encoding, kept_before, skipped_after, lost_indices):
    rows = make_rows(12)
    rows[4:6] = [rows[4][:kept_before] + "\0" * 4096 + rows[5][skipped_after:]]
    path = tmp_path / "a.csv"
    path.write_text("\n".join(["time,flow,level", *rows, ""]), encoding)
    frame = adc.read_sensors(path)
    assert frame.to_numpy().tolist() == np.delete(make_values(12), lost_indices, axis=0).tolist()
    assert ("null bytes" in frame.attrs["notes"]) == bool(kept_before or skipped_after)


def test_null_bytes_at_the_start_and_as_padding_lose_nothing():
    assert_readings(parse_lines(["\0" * 5000 + "time,flow,level", *make_rows(9)]), 9)
    assert_readings(parse_lines([line + "\0\0" for line in ["time,flow,level", *make_rows(9)]]), 9)


def test_number_cut_by_trailing_null_bytes_is_dropped():
    content = "\n".join(["time,flow,level", *make_rows(9)])[:-3].encode() + bytes(99)
    assert_readings(tables.parse_text_table(convert_to_utf8(content, None, ReadLog()), ReaderOptions(), ReadLog()), 8)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    separator=st.sampled_from([",", ";", "\t", "|", " "]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    row_count=st.sampled_from([3, 20, 200]),
    preamble=st.lists(st.sampled_from(["Pump house 7", "# gain = 2", "", "Start:{0}2024-03-01", "Serial{0}17"])),
    insertions=st.lists(st.tuples(st.integers(1, 200), st.sampled_from([*MESSAGES, "", "\0" * 9])), max_size=20),
)
def test_each_row_keeps_its_values_and_its_line_number(separator, line_end, row_count, preamble, insertions):
    rows = make_rows(row_count, separator)
    body = list(rows)
    for index, line in insertions:
        body.insert(index, line)
    lines = [line.format(separator) for line in [*preamble, separator.join(NAMES), *body]]
    table = parse_lines(lines, line_end=line_end)
    assert_readings(table, row_count)
    assert [lines[table.get_line_number(index) - 1] for index in range(row_count)] == rows


def test_two_integer_columns_are_not_one_with_decimal_commas():
    assert parse_lines(["a,b", "1,5", "2,7"]).cells.to_dict("list") == {"a": [1, 2], "b": [5, 7]}
    assert parse_lines(["a", "1,5", "2,7"], separator=";").cells.to_dict("list") == {"a": [1.5, 2.7]}


@pytest.mark.parametrize("time_format", ["%a %b %e %H:%M:%S %Y", "%d %b %Y %H:%M"])
def test_timestamp_of_several_words_is_one_cell_between_spaces(time_format):
    table = parse_lines(["time flow level", *make_rows(200, " ", time_format)])
    assert list(table.cells) == NAMES
    assert_readings(table, 200)


@pytest.mark.parametrize("names", [["5cm", "10cm"], ["High", "Low"], ["Pump: flow", "Pump: level"]])
def test_names_that_resemble_values_are_names_in_a_table_without_times(names):
    rows = [f"{flow},{level}" for flow, level in make_values(9)]
    assert_readings(parse_lines([",".join(names), *rows]), 9, names)


def test_short_rows_of_a_table_without_times_are_padded():
    cells = parse_lines(["a,b,c,d,e", "1,2", "3,4,5,6,7", "8,9", "1,2,3,4,5"]).cells
    assert list(cells["b"]) == [2, 4, 9, 2]
    assert list(cells["e"].isna()) == [True, False, True, False]
