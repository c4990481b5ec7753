"""The report, the summary, the plots and the notebook your_data.ipynb."""

import base64
import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from hypothesis import given
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.app.plots import plot_event, plot_result, render_result_html
from ad_companion.app.report import encode_trace, format_annotate_command, render_report, select_listed_events
from ad_companion.app.summary import EventVariable
from ad_companion.app.traces import ContextSelector, find_shaded_periods, select_context_rows

SCRIPT, MATH, IMAGE, FLOW = NAMES = [
    "</script><script>alert(1)</script>",
    r"$\bad{$",
    "<img src=x onerror=alert(2)>",
    "flow",
]
UNIT = r"<i>$\m$"
FILE_NAME = "<b>$^$plant.csv"
COMMENT = "<img src=x onerror=alert(3)>"
TIMES = pd.date_range("2024-01-01", periods=1500, freq="h", tz="+09:00")
SPIKES = {1000: (0, 25), 1100: (2, 12), 1200: (1, -40)}  # by row: the column, and the size in standard deviations
CODE_ROWS = range(100, 200, 15)
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Detect on three spikes, of which the first directly follows an outage, and seven codes in `flow`.

    The range check also flags the two largest spikes.
    """
    frame = make_sensor_readings(1500).set_axis(TIMES).set_axis(NAMES, axis=1).round(3)
    for row_index, (column_index, size) in SPIKES.items():
        frame.iloc[row_index, column_index] += size * frame.iloc[:, column_index].std()
    frame.iloc[CODE_ROWS, 3] = -9999
    path = tmp_path_factory.mktemp("input") / FILE_NAME
    frame.drop(TIMES[700:1000]).to_csv(path)
    result = adc.detect(path, method="spc", train=600)
    events = result.events.copy()
    events.loc[events["variable 1"] == MATH, "unit 1"] = UNIT
    return replace(result, events=events, units={MATH: UNIT})


@pytest.fixture(scope="module")
def daily_result(result):
    """Return `result` as from a state directory, with an old event 900, an open event 7 and three annotations."""
    ids = [get_event_id(result, row_index) for row_index in (1000, 1100, 1200, 1200)]
    events = result.events.loc[ids].set_axis([31, 7, 12, 900])
    events = events.assign(open=[False, True, False, False], annotation=["", "confirmed", "false-alarm", "false-alarm"])
    events.loc[900, ["start", "end", "peak"]] = TIMES[0] - pd.Timedelta("30D")
    rows = [
        ("false-alarm", TIMES[1200], TIMES[1200], "", 12, COMMENT),
        ("maintenance", TIMES[0] - pd.Timedelta("1D"), TIMES[20], IMAGE, pd.NA, ""),
        ("new-normal", TIMES[1300], TIMES[1350], "", pd.NA, ""),
    ]
    annotations = pd.DataFrame(rows, [1, 2, 5], ["kind", "start", "end", "sensors", "event", "comment"])
    detections = result.examined.detections.copy()
    detections.loc[TIMES[1400:1403], ["source", "alarm"]] = ["dismissed", False]
    examined = replace(result.examined, detections=detections)
    return replace(result, events=events, annotations=annotations, examined=examined, state=Path("it's $HOME"))


def get_event_id(result, row_index):
    events = result.events
    return events.index[(events["source"] == "model") & (events["peak"] == TIMES[row_index])].item()


@pytest.fixture
def open_report(browser):
    """Return a function that opens a result's report offline. A dialog, an error or a request fails the test."""
    unexpected_events = []

    def open_page(result, fragment="", **options):
        Path("report.html").write_text(render_report(result), encoding="utf-8")
        page = browser.new_page(offline=True, timezone_id="America/New_York", **options)
        for event_name in ("dialog", "pageerror", "console"):
            page.on(event_name, lambda event: unexpected_events.append(event))
        page.on("request", lambda request: request.url.startswith("file:") or unexpected_events.append(request))
        page.goto(Path("report.html").resolve().as_uri() + fragment)
        return page

    yield open_page
    assert not unexpected_events


def list_shown_ids(page):
    return [int(text) for text in page.locator("#event-table .toggle:visible").all_inner_texts()]


def get_timeline_range(page):
    return pd.to_datetime(page.evaluate("timelinePlot.layout.xaxis.range"), format="ISO8601").tz_localize(TIMES.tz)


def is_in_viewport(page, selector):
    return 0 <= round(page.locator(selector).bounding_box()["y"]) < page.viewport_size["height"]


def decode_values(trace):
    return trace["base"] + np.frombuffer(base64.b64decode(trace["values"]), "<f4").astype(float)


@pytest.mark.parametrize(
    ("observed", "expected", "unit", "text"),
    [
        (0.4812, 0.1987, "", "x 0.48, expected 0.20"),
        (101_325.2, 101_324.9, "Pa", "x 101325.20 Pa, expected 101324.90 Pa"),
        (-7999, 3.21, "", "x -7999, expected 3.2"),
        (30, -1e-9, "", "x 30, expected 0"),
        (3e-12, 1e-12, "A", "x 3e-12 A, expected 1e-12 A"),
        (5, 5, "", "x 5, expected 5"),
        (0.48, np.nan, "mm", "x high at 0.48 mm"),
        (np.nan, np.nan, "mm", "x high"),
    ],
)
def test_event_variable_shows_the_difference_between_its_values(observed, expected, unit, text):
    assert str(EventVariable("x", "high", observed, expected, unit)) == text


def test_summary_counts_all_events_and_prints_as_sentences(result):
    assert isinstance(result.summary, list)
    headline, strongest, *_ = str(result.summary).splitlines()
    assert headline == "12 events found: 3 by the detector, 9 by the data quality checks."
    assert strongest.startswith(f"The strongest is event {get_event_id(result, 1200)}, at 2024-02-20 00:00")
    observed, expected = map(float, re.search(r"\$ (\S+) <i>.*expected (\S+)", strongest).groups())
    assert observed == pytest.approx(result.raw[MATH][TIMES[1200]], abs=0.5)
    assert expected == pytest.approx(result.raw[MATH].median(), abs=3 * result.raw[MATH][:600].std())


def test_summary_of_daily_operation_counts_open_events_and_dismissed_rows(daily_result):
    assert daily_result.summary[:2] == ["4 events found so far, by the detector.", "1 event is still open: event 7."]
    assert daily_result.summary[2].startswith("The strongest that no annotation dismisses is event 31,")
    assert daily_result.summary[3].startswith("3 rows above the threshold matched a false alarm")


@given(st.lists(st.sampled_from("nam"), min_size=1, max_size=400), st.data())
def test_context_rows_match_a_direct_search(kinds, data):
    """A row is normal, alarming or missing."""
    kinds = np.repeat(kinds, 5)
    start = data.draw(st.integers(0, len(kinds) - 1))
    stop = data.draw(st.integers(start + 1, len(kinds)))
    expected = set(range(start, stop))
    for allowed, count in [("na", max(40, stop - start)), ("n", 20)]:
        expected.update([index for index in range(start) if kinds[index] in allowed][-count:])
        expected.update([index for index in range(stop, len(kinds)) if kinds[index] in allowed][:count])
    assert list(select_context_rows(slice(start, stop), kinds != "m", kinds == "n")) == sorted(expected)


@given(st.lists(st.floats(-1e30, 1e30).filter(lambda value: abs(value) > 1e-20), min_size=1))
def test_encoded_values_keep_seven_digits(values):
    trace = encode_trace(np.arange(len(values)).astype("datetime64[s]"), np.array(values))
    np.testing.assert_allclose(decode_values(trace), values, rtol=1e-7)


def test_encoded_values_keep_small_changes_of_a_large_reading():
    values = np.array([100_000_003, np.nan, 100_000_004.5])
    np.testing.assert_array_equal(decode_values(encode_trace(np.arange(3).astype("datetime64[s]"), values)), values)


def test_context_of_a_code_event_has_only_real_readings(result):
    (trace,) = ContextSelector(result).select(result.events.query("source == 'code'").iloc[3], 1000).traces
    assert np.nanmin(trace.values[0]) > 0
    assert np.isfinite(trace.values[0]).sum() == 80


def test_context_of_a_range_event_has_its_outliers_but_no_codes():
    frame = make_sensor_readings(600)
    frame.iloc[400:403, 0] = [-4000, -9999, -3000]
    result = adc.detect(frame, method="spc")
    (trace,) = ContextSelector(result).select(result.events.query("source == 'range'").iloc[0], 1000).traces
    assert list(trace.values[0][trace.values[0] < 0]) == [-4000, -3000]


def test_training_interval_in_the_middle_is_described_and_marked():
    result = adc.detect(make_sensor_readings(600, step="1h"), method="spc", train=("2024-01-06", "2024-01-16"))
    expected = "trained on 2024-01-06 00:00 to 2024-01-15 23:00, and scored the other rows from 2024-01-01 00:00 to"
    assert expected in str(result.summary)
    assert find_shaded_periods(result)["training"][0, 0] == np.datetime64("2024-01-05T23:30")


def test_shaded_periods_are_in_wall_clock_time_and_within_the_rows(daily_result):
    periods = {
        kind: spans.astype("datetime64[m]").astype(str).tolist()
        for kind, spans in find_shaded_periods(daily_result).items()
    }
    assert periods["outage"] == [["2024-01-30T03:30", "2024-02-11T15:30"]]
    assert periods["training"] == [["2023-12-31T23:30", "2024-01-25T23:30"]]
    assert periods["maintenance"] == [["2024-01-01T00:00", "2024-01-01T20:00"]]
    assert periods["new-normal"] == [["2024-02-24T04:00", "2024-02-26T06:00"]]


def test_maintenance_in_a_state_is_shaded_and_is_no_outage():
    frame = make_sensor_readings(600, step="1h")
    adc.detect(frame[:500], method="spc", state="state")
    assert main(["annotate", "state", "--start", "2024-01-15", "--end", "2024-01-17", "--as", "maintenance"]) == 0
    result = adc.detect(frame[500:], state="state")
    assert {"maintenance", "outage"} & set(find_shaded_periods(result)) == {"maintenance"}
    assert "outage" not in str(result.summary)


def test_long_event_log_lists_the_open_recent_and_strongest_events(result):
    times = pd.date_range("2020", periods=1000, freq="D")
    events = result.events.loc[[get_event_id(result, 1000)] * 1000].set_axis(range(1000))
    events = events.assign(start=times, end=times, open=events.index == 600, **{"peak score": range(1000, 0, -1)})
    listed_ids = select_listed_events(events).index
    assert len(listed_ids) == 300
    assert {*range(200), 600, *range(925, 1000)} <= set(listed_ids)


@pytest.mark.parametrize(("directory", "argument"), [("a 'b'; $c", "a 'b'; $c"), ("--help", "./--help")])
def test_annotate_command_keeps_the_directory_as_one_argument(directory, argument):
    assert shlex.split(format_annotate_command(Path(directory), 7))[1:5] == ["annotate", argument, "--event", "7"]


def test_table_sorts_and_filters_and_shows_user_text_as_text(result, open_report):
    page = open_report(result)
    events = result.events
    first, second, third = (get_event_id(result, row_index) for row_index in SPIKES)
    assert page.inner_text("h1") == f"Anomalies in {FILE_NAME}"
    assert page.inner_text("#event-count") == f"Showing {len(events)} of {len(events)} events."
    assert not page.is_visible("#script-warning")
    assert list_shown_ids(page)[:3] == [third, first, second]
    assert re.search(f"{re.escape(UNIT)}, expected", page.inner_text(f"#event-{third} .overview"))
    assert page.inner_text(f"#event-{third} figcaption") == f"{MATH} ({UNIT})"
    assert all(name in page.inner_text("#variables") for name in NAMES)
    assert "A site file supplies the units" in page.inner_text("body")
    assert "Rules that fired" not in page.content()

    page.click("th[data-key=strength]")
    assert list_shown_ids(page)[-3:] == [second, first, third]
    page.click("th[data-key=time]")
    assert list_shown_ids(page) == list(events.index)
    page.click("th[data-key=time]")
    assert list_shown_ids(page) == list(events.index[::-1])
    page.click("th[data-key=source]")
    assert list(events["source"][list_shown_ids(page)]) == ["code"] * 7 + ["range"] * 2 + ["model"] * 3
    page.click("th[data-key=sensor]")
    assert list(events["variable 1"][list_shown_ids(page)].unique()) == [SCRIPT, IMAGE, MATH, FLOW]

    page.select_option("[name=source]", "data quality: code")
    assert set(list_shown_ids(page)) == set(events.index[events["source"] == "code"])
    page.fill("[name=from]", "2024-01-05")
    page.fill("[name=to]", "2024-01-06")
    assert sorted(events["start"][list_shown_ids(page)]) == list(TIMES[[100, 115, 130]])
    page.click("#clear-filters")
    page.fill("[name=strength]", "3")
    assert set(list_shown_ids(page)) == set(events.index[events["peak score"] / events["threshold"] >= 3])
    page.select_option("[name=sensor]", SCRIPT)
    assert list_shown_ids(page) == [first]
    assert page.locator("#markers a").all_inner_texts() == [str(first)]
    assert page.inner_text("#shown-count") == "1"
    assert page.locator("img, i:not([style])").count() == 0


def test_timeline_and_table_link_to_each_other(result, open_report):
    page = open_report(result)
    event_id = get_event_id(result, 1000)
    assert page.evaluate("timelinePlot.data.find(trace => trace.name == 'score').x[0]") == "2024-01-01T00:00:00.000"
    assert {"outage", "training"} <= set(page.evaluate("timelinePlot.data.map(trace => trace.name)"))
    page.evaluate("document.head.append(Object.assign(document.createElement('base'), {href: 'file:///other/'}))")

    page.click(f"#markers a:text-is('{event_id}')")
    assert is_in_viewport(page, f"#event-{event_id}")
    band, expected, readings = page.locator(f"#event-{event_id} .event-plot").first.evaluate("plot => plot.data")
    index = readings["x"].index("2024-02-11T16:00:00.000")
    assert readings["y"][index] == pytest.approx(result.raw[SCRIPT][TIMES[1000]])
    assert expected["y"][index] == pytest.approx(result.expected[SCRIPT][TIMES[1000]])
    assert max(filter(None, band["y"])) < readings["y"][index]
    assert readings["x"][0] == "2024-01-28T12:00:00.000"  # 40 readings before the outage
    assert readings["y"][index - 1] is None

    page.click(f"#event-{event_id} >> text=Show on the timeline")
    start, end = get_timeline_range(page)
    assert TIMES[940] < start < TIMES[1000] < end < TIMES[1060]
    assert is_in_viewport(page, "#timeline")
    assert page.inner_text("#markers .selected") == str(event_id)

    page.click("text=All rows")
    box = page.locator("#timeline .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 0.05 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.15 * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()
    assert page.locator("#markers a").all_inner_texts() == [
        str(id) for id in result.events.query("source == 'code'").index
    ]


def test_phone_layout_shows_everything_and_a_swipe_scrolls(result, open_report):
    page = open_report(result, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    get_boxes = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    cells = page.locator("#variables .numeric:visible").evaluate_all(get_boxes)
    assert len(cells) == 16
    assert all(0 <= cell["left"] < cell["right"] <= 390 for cell in cells)
    boxes = page.locator("#markers > *, #timeline, #scores + .legend").evaluate_all(get_boxes)
    for index, box in enumerate(boxes):
        for other in boxes[:index]:
            is_beside = box["left"] >= other["right"] or other["left"] >= box["right"]
            assert is_beside or box["top"] >= other["bottom"] or other["top"] >= box["bottom"]

    session = page.context.new_cdp_session(page)
    for plot in (page.locator("#timeline"), page.locator(".event-plot:visible").first):
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        get_ranges = "plot => JSON.stringify([plot.layout.xaxis.range, plot.layout.yaxis.range])"
        ranges = plot.evaluate(get_ranges)
        scroll_offset = page.evaluate("scrollY")
        for kind, y in [("touchStart", 420), *[("touchMove", y) for y in range(400, 300, -20)]]:
            session.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200 + (420 - y) / 4, "y": y}]}
            )
        page.wait_for_timeout(150)  # a finger at rest starts no fling
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert page.evaluate("scrollY") > scroll_offset + 50
        assert plot.evaluate(get_ranges) == ranges

    group_marker = page.locator("#markers button").first
    hidden_count = int(group_marker.inner_text())
    group_marker.tap()
    assert len(list_shown_ids(page)) == 3 + hidden_count
    page.tap("#clear-filters")
    page.tap("th[data-key=time]")
    assert list_shown_ids(page) == list(result.events.index)
    page.tap("text=Zoom in")
    event_id = get_event_id(result, 1000)
    page.tap(f"#markers a:text-is('{event_id}')")
    assert page.locator(f"#event-{event_id} .js-plotly-plot").first.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_report_of_daily_operation_shows_annotations_and_old_events(daily_result, open_report):
    page = open_report(daily_result, "#event-900")
    assert list_shown_ids(page) == [12, 7, 31, 900]
    assert "lies before the rows of this report" in page.inner_text("#event-900")
    assert page.locator("#event-900 .event-plot").count() == 0
    assert shlex.split(page.inner_text("#event-900 .command"))[2:5] == ["it's $HOME", "--event", "900"]
    assert COMMENT in page.inner_text("#event-12")
    assert COMMENT in page.inner_text("#annotations")
    assert {"maintenance", "new-normal"} <= set(page.evaluate("timelinePlot.data.map(trace => trace.name)"))
    page.select_option("[name=annotation]", "false-alarm")
    assert list_shown_ids(page) == [12, 900]
    page.click("#clear-filters")
    page.select_option("[name=state]", "open")
    assert list_shown_ids(page) == [7]
    page.click("#annotations a")
    assert 12 in list_shown_ids(page)


def test_report_works_without_events_and_says_when_scripts_do_not_run(result, open_report):
    page = open_report(replace(result, events=result.events[:0]))
    page.click("text=Zoom in")
    assert get_timeline_range(page)[0] > TIMES[400]
    page = open_report(result, java_script_enabled=False)
    assert "Trust HTML" in page.locator("#script-warning:visible").inner_text()
    assert len(list_shown_ids(page)) == len(result.events)


def test_sensor_filter_finds_every_sensor_of_a_grouped_dropout():
    frame = make_sensor_readings(600, columns=6).set_axis(["a", "b", "c", "d", "e, f", "e, f2"], axis=1)
    frame.iloc[400:405, :5] = -9999
    html = render_report(adc.detect(frame, method="spc"))
    events = json.loads(re.search(r"const events = (.*);", html)[1])
    assert [event["sensors"] for event in events if "code" in event["source"]] == [["a", "b", "c", "d", "e, f"]]


def test_plot_event_draws_the_expected_values_and_user_text(result):
    figure = plot_event(result, get_event_id(result, 1200))
    figure.savefig("event.png")  # mathtext would raise an error on the name and the unit
    axes = figure.axes[0]
    assert axes.get_title("left").startswith(MATH)
    assert axes.get_ylabel() == UNIT
    readings, expected = (line.get_ydata() for line in axes.lines)
    np.testing.assert_allclose(readings, result.raw[MATH][TIMES[1160:1241]])
    np.testing.assert_allclose(expected, result.expected[MATH][TIMES[1160:1241]])


def test_plot_event_shortens_an_outage(result):
    axes = plot_event(result, get_event_id(result, 1000)).axes[0]
    points = [(time, 0) for time in axes.convert_xunits(TIMES[[660, 699, 1000, 1040]].tz_localize(None))]
    before, outage, after = np.diff(axes.transData.transform(points)[:, 0])
    assert before / after == pytest.approx(39 / 40)
    assert outage < before / 5


def test_plot_event_loads_the_rows_of_an_old_event(result, daily_result, monkeypatch):
    with pytest.raises(ValueError, match=r"event_id=8\. .*: 7, 12, 31, 900\."):
        plot_event(daily_result, 8)
    detections = result.examined.detections[-100:]
    recent = replace(
        result, examined=replace(result.examined, detections=detections), training=result.training[-100:], labels=None
    )
    periods = []
    monkeypatch.setattr(type(result), "load_period", lambda _, *period: periods.append(period) or result)
    assert plot_event(recent, get_event_id(result, 1100)).axes[0].get_title("left").startswith(IMAGE)
    assert periods == [(TIMES[900], TIMES[1300])]
    with pytest.raises(ValueError, match=r"readings of event 900 .* are not available"):
        plot_event(daily_result, 900)


def test_plot_result_numbers_the_events_within_its_rows(result, daily_result):
    figure = plot_result(daily_result)
    figure.savefig("timeline.png")
    assert figure.axes[0].get_title("left") == FILE_NAME
    assert {text.get_text() for text in figure.axes[1].texts} == {"7", "12", "31"}
    assert {"outage", "maintenance"} <= {text.get_text() for text in figure.legends[0].get_texts()}
    assert not plot_result(replace(result, events=result.events[:0])).axes[1].texts


def test_notebook_display_escapes_user_text(result):
    html = render_result_html(result)
    assert set(re.findall(r"<(\w+)", html)) <= {
        "div",
        "p",
        "b",
        "ul",
        "li",
        "table",
        "tr",
        "th",
        "td",
        "code",
        "details",
        "summary",
    }
    assert "&lt;b&gt;$^$plant.csv" in html
    assert html.count("<tr>") == 6


def test_notebook_under_papermill_writes_the_same_events_as_the_command():
    frame = make_sensor_readings(1500, step="1h")
    frame.iloc[1000, 0] += 25 * frame["s0"].std()
    frame.to_csv("plant.csv")
    notebook = Path(__file__).parent.parent / "nbs" / "your_data.ipynb"
    papermill = Path(sys.executable).with_name("papermill")
    subprocess.run([papermill, notebook, "run.ipynb", "-y", "files: [plant.csv]", "-p", "out", "run #1"], check=True)
    assert main(["detect", "plant.csv"]) == 0
    assert Path("run #1/events.csv").read_bytes() == Path("anomalies/events.csv").read_bytes()
    cells = nbformat.read("run.ipynb", 4).cells
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output for output in outputs) == 2  # a cell's value, and a figure in a loop
    assert 'href="run%20%231/report.html"' in outputs[-1]["text/html"]


@pytest.mark.slow
def test_report_on_a_million_rows_is_small_and_keeps_the_peak_score():
    frame = make_sensor_readings(1_000_000, columns=5)
    frame.iloc[765_433, 2] += 1e4
    frame.to_parquet("plant.parquet")
    result = adc.detect("plant.parquet")
    starts = frame.index[400_000::1500]
    events = result.events.iloc[[0] * len(starts)].set_axis(range(len(starts)))
    variables = {f"variable {rank}": f"s{rank}" for rank in (1, 2, 3)}
    html = render_report(
        replace(result, events=events.assign(start=starts, end=starts + pd.Timedelta("2D"), **variables))
    )
    assert len(html.encode()) < 10e6
    timeline = json.loads(re.search(r"const timeline = (.*);", html)[1])
    assert np.nanmax(decode_values(timeline["score"])) == pytest.approx(result.scores["score"].max())
