"""Write a known frame as a logger's export, with any combination of the traits that real exports have."""

import numpy as np
import pandas as pd

NAMES = ["Inlet", "Outlet", "Speed", "Power"]
UNITS = ["bar", "bar", "rpm", "W"]


def format_meridiem(time, morning, afternoon):
    return f"{time:%I:%M:%S} {morning if time.hour < 12 else afternoon}"


def format_midnight_as_previous_day(time, hour_text):
    is_midnight = time == time.normalize()
    return f"{time - pd.Timedelta('1D'):%Y-%m-%d} {hour_text}:00" if is_midnight else f"{time:%Y-%m-%d %H:%M}"


# The names of the time columns, and a function that gives their cells.
TIME_FORMS = {
    "iso": (["Time"], lambda time: [time.isoformat()]),
    "date and time": (["Date", "Time"], lambda time: [f"{time:%d.%m.%Y}", f"{time:%H:%M:%S}"]),
    "us": (["Timestamp"], lambda time: [f"{time:%m/%d/%Y} {format_meridiem(time, 'AM', 'PM')}"]),
    "localized meridiem": (["Fecha"], lambda time: [f"{time:%d/%m/%Y} {format_meridiem(time, 'a. m.', 'p. m.')}"]),
    "ctime": (["Time"], lambda time: [time.ctime()]),
    "day of year": (
        ["Year", "DOY", "HHMM"],
        lambda time: [f"{time:%Y}", f"{time:%j}", str(100 * time.hour + time.minute)],
    ),
    "digits": (["Date", "Time"], lambda time: [f"{time:%Y%m%d}", f"{time:%H%M}"]),
    "unix": (["epoch"], lambda time: [str(int(time.timestamp()))]),
    "hour 24": (["Time"], lambda time: [format_midnight_as_previous_day(time, "24")]),
    "midnight under the previous date": (["Time"], lambda time: [format_midnight_as_previous_day(time, "00")]),
}
NUMBER_FORMS = {
    "plain": lambda value: f"{value:.2f}",
    "apostrophe": lambda value: f"'{value:.2f}" if value < 0 else f"{value:.2f}",
    "brackets": lambda value: f"({-value:.2f})" if value < 0 else f"{value:.2f}",
    "currency": lambda value: f"-${-value:.2f}" if value < 0 else f"${value:.2f}",
    "prefixed unit": lambda value: f"{value / 1000:.5f} kW" if abs(value) > 30 else f"{value:.2f} W",
}
PREAMBLES = {
    "none": [],
    "title": ["Export of line 4", ""],
    "comments": ["# Operator = night shift", "# StartTime = 2023-05-13 06:00:00", "# Gain = 2.5"],
    "keys": ["Serial number:|48213", "Firmware:|2.1.7", "Channels:|4", ""],
}
TRAITS = {
    "time": list(TIME_FORMS),
    "number": list(NUMBER_FORMS),
    "preamble": list(PREAMBLES),
    "header": ["names", "names and units", "commented names and units"],
    "dialect": [(",", "."), (";", ","), ("\t", "."), ("\t", ",")],
    "missing": ["", "Bad", "#N/A", "Err12", "999.00"],
    "messages": [0, 0.05, 1.5],
    "footer": ["", "End of export", "END|OF|DATA|FILE|OF|THE|LOGGER|FOR|LINE|FOUR"],
    "null bytes": [False, True],
    "encoding": ["utf-8", "utf-8-sig", "utf-16"],
    "newline": ["\n", "\r\n"],
    "row count": [150, 400, 1600],
}


def draw_traits(seed):
    """Return one value of each of `TRAITS`. Each is the first, plain one with a probability of at least a third."""
    rng = np.random.default_rng(seed)
    return {name: values[rng.integers(len(values)) * (rng.random() < 2 / 3)] for name, values in TRAITS.items()}


def make_known_frame(row_count):
    """Return half-hourly readings of both signs. The third column is missing in two of three rows."""
    rng = np.random.default_rng(row_count)
    times = pd.date_range("2023-05-13 06:00", periods=row_count, freq="30min")
    frame = pd.DataFrame(rng.normal(10, 20, (row_count, len(NAMES))).round(2), times, NAMES)
    frame.iloc[np.arange(row_count) % 3 > 0, 2] = np.nan
    return frame


def write_export(traits):
    """Return the bytes of an export with `traits`, and the frame that it holds."""
    frame = make_known_frame(traits["row count"])
    separator, decimal = traits["dialect"]
    time_names, format_time = TIME_FORMS[traits["time"]]
    header = [[*time_names, *NAMES]]
    if traits["header"] != "names":
        header.append([*["-"] * len(time_names), *UNITS])
    comment_mark = "#" if traits["header"].startswith("commented") else ""
    lines = [line.replace("|", separator) for line in PREAMBLES[traits["preamble"]]]
    lines += [comment_mark + separator.join(row) for row in header]

    rng = np.random.default_rng(0)
    for index, (time, *values) in enumerate(frame.itertuples()):
        cells = [traits["missing"] if np.isnan(value) else f"{value:.2f}" for value in values[:-1]]
        cells = [cell.replace(".", decimal) for cell in [*cells, NUMBER_FORMS[traits["number"]](values[-1])]]
        null_bytes = "\0" * 300 if traits["null bytes"] and index == 70 else ""
        lines.append(null_bytes + separator.join([*format_time(time), *cells]))
        lines += ["Modem switched on"] * rng.poisson(traits["messages"])
    lines += [traits["footer"].replace("|", separator), ""]
    return traits["newline"].join(lines).encode(traits["encoding"]), frame
