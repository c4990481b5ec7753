"""One model for each machine: how the input is split, isolated failures, the ranking, and the index page."""

import gzip
import json
import os
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from hypothesis import example, given
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.app.fleet import detect_fleet
from ad_companion.app.fleet_hints import describe_possible_fleet
from ad_companion.app.fleet_inputs import MAX_MACHINES, group_by_column, group_by_file, make_directory_name
from ad_companion.app.fleet_result import FleetResult
from ad_companion.data.readers.api import read_files
from ad_companion.data.readers.options import ReaderOptions
from ad_companion.data.site.schema import Site

ROW_COUNT = 600
MARKUP_NAME = "=<img src=x onerror=document.title=1>../CON"


def make_machine(seed, fault_rows=slice(0), fault_size=0, column_count=3):
    """Return uniform noise, which never reaches a three-sigma limit, with a fault in the second column."""
    values = np.random.default_rng(seed).uniform(10, 11, (ROW_COUNT, column_count))
    times = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h", name="time")
    readings = pd.DataFrame(values, times).add_prefix("s")
    readings.iloc[fault_rows, 1] += fault_size
    return readings.round(3)


MACHINES = {
    "pump_1": make_machine(1),
    "pump_2": make_machine(2, slice(400, 405), 4),
    "pump_3": make_machine(3, slice(-5, None), 1.5),
    "pump_10": make_machine(4, slice(-5, None), 2.5),
}


def stack_machines(machines=MACHINES, column="machine"):
    return pd.concat(readings.assign(**{column: name}) for name, readings in machines.items())


def write_files(directory, contents):
    for name, readings in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        readings.to_csv(directory / name)
    return directory


def make_detect_function():
    """Return a local function, which is pickled by value, so that a worker need not import this module."""

    def detect_machine(source, directory_name):
        if directory_name == "killed":
            os._exit(1)
        if directory_name == "buggy":
            raise KeyError("x")
        return adc.detect(source, method="spc")

    return detect_machine


detect_machine = make_detect_function()


def run_fleet(source, group_by="file", scheduler=None):
    return detect_fleet(source, group_by, Site(), detect_machine, scheduler)


def list_machine_files(paths):
    machines = group_by_file(paths, ReaderOptions()).machines
    return {name: len(machine.paths or machine.tables) for name, machine in machines.items()}


def assert_same_results(results, expected_results):
    assert list(results) == list(expected_results)
    for name, expected in expected_results.items():
        pd.testing.assert_frame_equal(results[name].scores, expected.scores)
        pd.testing.assert_frame_equal(results[name].events, expected.events)


@pytest.fixture(scope="module")
def machine_directory(tmp_path_factory):
    directory = write_files(tmp_path_factory.mktemp("machines"), {f"{name}.csv": MACHINES[name] for name in MACHINES})
    (directory / "pump_4.csv").touch()
    (directory / "pump_5.csv.gz").write_bytes(b"not gzip")
    return directory


@pytest.fixture(scope="module")
def separate_results(machine_directory):
    return {name: detect_machine([machine_directory / f"{name}.csv"], name) for name in MACHINES}


@pytest.fixture(scope="module")
def fleet(machine_directory):
    return run_fleet([machine_directory])


def test_each_machine_equals_its_separate_result_and_bad_files_are_recorded(fleet, separate_results):
    assert_same_results(fleet.results, separate_results)
    assert list(fleet.errors) == ["pump_4", "pump_5"]
    assert "empty" in fleet.errors["pump_4"] and "damaged" in fleet.errors["pump_5"]
    assert fleet.summary[0] == "2 of 4 machines have an open event. 2 more could not be analyzed."
    assert fleet.events["machine"].value_counts().to_dict() == {"pump_2": 2, "pump_3": 1, "pump_10": 1}


def test_open_events_rank_above_a_stronger_past_event(fleet):
    ranking = fleet.ranking
    assert list(ranking.index) == ["pump_10", "pump_3", "pump_2", "pump_1", "pump_4", "pump_5"]
    assert list(ranking["status"]) == ["open event", "open event", "past events", "normal", "no result", "no result"]
    assert list(ranking["rank"].fillna(0)) == [1, 2, 3, 4, 0, 0]
    assert ranking["peak ratio"].idxmax() == "pump_2"
    assert list(ranking.loc["pump_3", ["variable", "direction", "alarm fraction"]]) == ["s1", "high", 5 / 400]


def test_a_machine_that_stopped_reporting_is_not_normal(separate_results):
    stopped = detect_machine(MACHINES["pump_1"][:400], "")
    ranking = FleetResult(separate_results | {"stopped": stopped}).ranking
    assert list(ranking.loc["stopped", ["rank", "status"]]) == [3, "stopped reporting"]


def test_old_events_of_the_log_and_false_alarms_do_not_count(separate_results):
    result = separate_results["pump_2"]
    old_events = result.events.assign(end=result.events["end"] - pd.Timedelta("365D"))
    results = {"old": replace(result, events=old_events)}
    for kind in "false-alarm", "confirmed":
        faulty = separate_results["pump_3"]
        results[kind] = replace(faulty, state=Path("state"), events=faulty.events.assign(annotation=kind))
    statuses = FleetResult(results).ranking["status"]
    assert statuses.to_dict() == {"old": "normal", "false-alarm": "normal", "confirmed": "open event"}


@pytest.mark.parametrize("layout", ["frame", "time_column", "long", "two_files"])
def test_grouping_by_a_column_equals_the_separate_results(layout, separate_results, tmp_path):
    source = stack_machines().sort_index(kind="stable")
    if layout == "time_column":
        source = source.reset_index().astype({"machine": "category"}).sample(frac=1, random_state=0)
    if layout == "long":
        long_table = source.melt("machine", var_name="tag", ignore_index=False)
        source = [write_files(tmp_path, {"long.csv": long_table})]
    if layout == "two_files":
        source[:1000].to_csv(tmp_path / "a.csv", sep=";", decimal=",")
        source[1000:].to_parquet(tmp_path / "b.parquet")
        source = [tmp_path]
    assert_same_results(run_fleet(source, "machine").results, separate_results)


def test_reader_options_and_exclusions_apply_once(separate_results, tmp_path):
    table = make_long_table(MACHINES, "machine").rename_axis("Zeit")
    hints = {"time_column": "Zeit", "tag_column": "tag"}
    paths = [write_files(tmp_path, {"a.csv": table})]
    fleet = detect_fleet(paths, "machine", Site(**hints), lambda source, _: adc.detect(source, method="spc", **hints))
    assert_same_results(fleet.results, separate_results)

    machines = group_by_column(stack_machines().assign(operator="x"), "machine", Site()).machines
    result = adc.detect(machines["pump_1"].read_frame(Site()), method="spc", exclude=["operator", "s0"])
    assert list(result.raw) == ["s1", "s2"]


def test_the_command_continues_the_state_of_each_machine_and_prints_each_event_once(tmp_path, capsys):
    options = ["--group-by", "file", "--method", "spc", "--train", "200", "--state", str(tmp_path / "state")]
    outcomes = []
    for day, rows in ("01", slice(100)), ("02", slice(100, 500)), ("03", slice(500, None)), ("03", slice(500, None)):
        directory = write_files(
            tmp_path / day, {f"{name}_2024-02-{day}.csv": MACHINES[name][rows] for name in MACHINES}
        )
        status = main(["detect", str(directory), *options, "--json", "--exit-code"])
        events = json.loads(capsys.readouterr().out)
        outcomes.append((status, sorted({event["machine"] for event in events})))
    assert outcomes == [(0, []), (3, ["pump_2"]), (3, ["pump_10", "pump_3"]), (0, [])]
    assert len(pd.read_csv(tmp_path / "state" / "pump_2" / "scores.csv")) == ROW_COUNT
    assert (tmp_path / "state" / "index.html").is_file()


def test_without_group_by_the_summary_says_that_the_files_look_like_a_fleet(tmp_path):
    directory = write_files(tmp_path / "machines", {f"{name}.csv": readings for name, readings in MACHINES.items()})
    assert "use --group-by file" in adc.detect(directory, method="spc").summary[0]


def test_any_exception_fails_only_its_machine():
    fleet = run_fleet(stack_machines(dict.fromkeys(["a", "buggy"], MACHINES["pump_1"])), "machine")
    assert list(fleet.results) == ["a"] and fleet.errors == {"buggy": "KeyError: 'x'"}


@pytest.mark.slow
def test_a_killed_worker_fails_only_its_machine():
    machines = dict.fromkeys(["a", "killed", "y", "z"], MACHINES["pump_1"])
    fleet = run_fleet(stack_machines(machines), "machine")
    assert list(fleet.results) == ["a", "y", "z"]
    assert "terminated" in fleet.errors["killed"]


def test_the_error_is_raised_if_all_machines_fail():
    short_machines = {name: readings[:10] for name, readings in MACHINES.items()}
    with pytest.raises(ValueError, match="only 10 rows"):
        run_fleet(stack_machines(short_machines), "machine")
    with pytest.raises(ValueError, match=r"no column 'Machin' to group by\. Did you mean 'machine'"):
        run_fleet(stack_machines(), "Machin")
    with pytest.raises(ValueError, match=f"the limit is {MAX_MACHINES}"):
        run_fleet(stack_machines(), "s0")
    with pytest.raises(ValueError, match="2,400 rows with no machine name"):
        run_fleet(stack_machines().assign(machine=np.nan), "machine")


@pytest.mark.slow
def test_a_dask_cluster_gives_the_local_results(machine_directory, fleet):
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster:
        remote_fleet = run_fleet([machine_directory], scheduler=cluster.scheduler_address)
    assert_same_results(remote_fleet.results, fleet.results)
    assert set(remote_fleet.errors) == set(fleet.errors)
    assert not any(result.files for result in remote_fleet.results.values())  # the workers opened no file


@pytest.mark.parametrize(
    ("file_names", "expected"),
    [
        ("p_3_2024-05 p_3_2024-06 p_4_2024-05", {"p_3": 2, "p_4": 1}),
        ("p_3_2024-05-01 p_3_20240502 p_3_20240503T0600 2024-05-04_p_3 p_3_05.05.2024 p_3_May_2024", {"p_3": 6}),
        ("p_2001 p_2002 p_2024 p_200105", {"p_2001": 1, "p_2002": 1, "p_2024": 1, "p_200105": 1}),
        ("p_2001_2024-05 p_2002_2024-05", {"p_2001": 1, "p_2002": 1}),
        ("p_03_05_2024 p_04_05_2024", {"p_03_05": 1, "p_04_05": 1}),
        ("p_1_2024 p_1_202401 q_2024", {"p_1": 2, "q": 1}),
        ("a/inlet a/2024/outlet b/inlet c", {"a": 2, "b": 1, "c": 1}),
        ("2024-05/a 2024-05/b 2024-06/a", {"a": 2, "b": 1}),
        ("2024/01/a 2024/01/b 2024/02/a", {"a": 2, "b": 1}),
        ("2001/data 2002/data", {"2001": 1, "2002": 1}),
        ("2024-05-01 2024-05-02", {"fleet": 2}),
    ],
)
def test_files_are_grouped_by_name_without_dates(file_names, expected, tmp_path):
    readings = MACHINES["pump_1"][:9]
    directory = write_files(tmp_path / "fleet", {f"{name}.csv": readings for name in file_names.split()})
    assert list_machine_files([directory]) == expected
    with zipfile.ZipFile(tmp_path / "fleet.zip", "w") as archive:
        for path in directory.rglob("*.csv"):
            archive.write(path, path.relative_to(tmp_path))
    if len(expected) > 1:
        assert list_machine_files([tmp_path / "fleet.zip"]) == expected


def test_equal_file_names_in_different_directories_are_different_machines(tmp_path):
    write_files(tmp_path, dict.fromkeys(["north/p.csv", "south/p.csv", "south/q.csv"], MACHINES["pump_1"][:9]))
    assert list_machine_files(sorted(tmp_path.glob("*/*.csv"))) == {"north/p": 1, "south/p": 1, "q": 1}
    assert list_machine_files(sorted(tmp_path.glob("*"))) == list_machine_files([tmp_path]) == {"north": 1, "south": 2}


def test_sheets_are_machines_only_in_the_workbook_of_a_fleet(tmp_path):
    def write_workbook(name, sheet_names):
        with pd.ExcelWriter(tmp_path / name) as writer:
            pd.DataFrame({"about": ["text"]}).to_excel(writer, sheet_name="Info", index=False)
            for sheet_name in sheet_names:
                MACHINES["pump_1"][:9].to_excel(writer, sheet_name=sheet_name)
        return tmp_path / name

    months = [write_workbook(f"all_2024-0{month}.xlsx", ["a", "b"]) for month in (1, 2)]
    assert list_machine_files(months) == {"a": 2, "b": 2}
    assert list_machine_files([write_workbook("p.xlsx", ["May", "June"])]) == {"p": 1}
    assert list_machine_files([write_workbook(name, ["in", "out"]) for name in ("p.xlsx", "q.xlsx")]) == {
        "p": 1,
        "q": 1,
    }


def test_column_values_stay_text_and_unassigned_rows_and_files_are_reported(tmp_path):
    names = ["007", "7", "7.0", "1.10", "spare", "", " "]
    lines = [f"2024-01-01 0{hour}:00,{name},{hour}.5" for hour, name in enumerate(names)]
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("\n".join(["time,id,flow", "UTC,,m3/h", *lines, ""]).encode()))
    write_files(tmp_path, {"b.csv": MACHINES["pump_1"]})
    fleet = group_by_column([tmp_path], "id", ReaderOptions())
    frames = {name: machine.read_frame(Site()) for name, machine in fleet.machines.items()}
    assert {name: list(frame["flow"]) for name, frame in frames.items()} == {
        "007": [0.5],
        "7": [1.5, 2.5],
        "1.10": [3.5],
        "spare": [4.5],
    }
    assert frames["7"].attrs["units"] == {"flow": "m3/h"}
    assert fleet.log.format_notes() == ["a.csv: dropped 2 rows with no machine name in 'id'"]
    assert list(fleet.errors) == ["b.csv"]


def test_each_machine_keeps_both_hours_at_the_end_of_daylight_saving_time(tmp_path):
    times = pd.date_range("2024-10-27", periods=24, freq="15min", tz="Europe/Berlin", name="time")
    readings = MACHINES["pump_1"][:24].set_axis(times.tz_localize(None))
    write_files(tmp_path, {"all.csv": stack_machines({"a": readings, "b": readings})})
    site = Site(time_zone="Europe/Berlin")
    for machine in group_by_column([tmp_path], "machine", site).machines.values():
        assert list(machine.read_frame(site).index) == list(times)


@given(st.text(), st.text())
@example("Pump", "pump")
@example("con", "../x")
@example("index.html", "machines.csv")
@example("x" * 300 + "a", "x" * 300 + "b")
def test_directory_names_are_portable_and_distinct(first_name, second_name):
    first, second = map(make_directory_name, (first_name, second_name))
    assert re.fullmatch(r"(?!(con|nul)$)[a-z0-9][a-z0-9_~-]{0,60}", first)
    assert (first == second) == (first_name == second_name)


def test_directory_names_never_change():
    """A state directory depends on them. The digest is the start of `printf Pump | sha256sum`."""
    assert [make_directory_name(name) for name in ("pump_3", "Pump")] == ["pump_3", "pump~871a51ca468d"]


def test_write_replaces_only_its_own_files_and_links_only_to_current_reports(separate_results, tmp_path):
    results = {name: separate_results[name] for name in ("pump_1", "pump_2", "pump_3")}
    results["pump_1"].write(tmp_path)  # an earlier run without group_by
    assert FleetResult(results).write(tmp_path) == {}
    assert not (tmp_path / "report.html").exists()

    (tmp_path / "pump_2/events.csv").write_text("my notes")
    del results["pump_3"]
    with pytest.warns(UserWarning, match="pump_2: Cannot replace 'events"):
        write_errors = FleetResult(results, {"pump_3": "bad file"}).write(tmp_path)
    assert list(write_errors) == ["pump_2"]
    assert (tmp_path / "pump_2/events.csv").read_text() == "my notes"
    assert re.findall(r'href="(.*)/report.html"', (tmp_path / "index.html").read_text()) == ["pump_1"]
    assert list(pd.read_csv(tmp_path / "machines.csv")["report"].dropna()) == ["pump_1/report.html"]

    with pytest.warns(UserWarning, match="not in this input: pump_2, pump_3"):
        FleetResult({"pump_1": results["pump_1"]}).write(tmp_path)

    (tmp_path / "index.html").write_text("my page")
    with pytest.raises(ValueError, match="Cannot replace 'index"):
        FleetResult(results).write(tmp_path)
    assert (tmp_path / "index.html").read_text() == "my page"


def test_results_are_neither_written_to_nor_read_from_the_input_directories(separate_results, tmp_path):
    write_files(tmp_path, {"pump_1/data.csv": MACHINES["pump_1"]})
    fleet = FleetResult({"pump_1": separate_results["pump_1"]}, files=[tmp_path / "pump_1/data.csv"])
    fleet.write(tmp_path / "anomalies")
    assert list_machine_files([tmp_path]) == {"pump_1": 1}
    with pytest.warns(UserWarning, match="overlaps the input files"):
        fleet.write(tmp_path)
    assert [path.name for path in (tmp_path / "pump_1").iterdir()] == ["data.csv"]


def test_index_works_offline_on_a_phone_and_names_stay_text(fleet, browser, tmp_path):
    results = {MARKUP_NAME: fleet.results["pump_10"], "x" * 300: fleet.results["pump_1"]}
    named_fleet = FleetResult(results, {"<b>bad</b>": MARKUP_NAME}, [MARKUP_NAME])
    named_fleet.write(tmp_path / "out")
    assert "<img" not in named_fleet._repr_html_()
    assert pd.read_csv(tmp_path / "out/machines.csv")["machine"][0] == f"'{MARKUP_NAME}"

    page = browser.new_page(offline=True, viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "out/index.html").as_uri())
    assert page.locator("td.machine").all_inner_texts() == [*results, "<b>bad</b>"]
    assert page.locator("img, b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name=MARKUP_NAME).click()
    page.wait_for_url("**/report.html")
    assert "pump_10" in page.title()


def make_long_table(machines, column):
    return stack_machines(machines, column).melt(column, var_name="tag", ignore_index=False)


PROBES = {name: make_machine(seed, column_count=2) for seed, name in enumerate(["nave", "crypt", "choir"])}
NUMBERED_MACHINES = dict(enumerate(MACHINES.values(), 1))
STAGGERED_MACHINES = {name: readings.shift(name, "s") for name, readings in NUMBERED_MACHINES.items()}
HINT_CASES = {
    "files": ({f"{name}.csv": readings for name, readings in MACHINES.items()}, "file"),
    "text column": ({"a.csv": stack_machines(column="pump name")}, "'pump name'"),
    "column like metadata": ({"a.csv": stack_machines(column="unit")}, "unit"),
    "numeric column": ({"a.csv": stack_machines(NUMBERED_MACHINES, "pump")}, "pump"),
    "staggered times": ({"a.csv": stack_machines(STAGGERED_MACHINES, "machine_id")}, "machine_id"),
    "long table": ({"a.csv": make_long_table(MACHINES, "pump")}, "pump"),
    "probe files": ({f"{name}.csv": readings for name, readings in PROBES.items()}, None),
    "numbered probes": ({f"probe_{name}.csv": readings for name, readings in NUMBERED_MACHINES.items()}, None),
    "probe column": ({"a.csv": stack_machines(PROBES, "location")}, None),
    "long table of probes": ({"a.csv": make_long_table(PROBES, "location")}, None),
    "long table of one machine": ({"a.csv": make_long_table({"p": MACHINES["pump_1"]}, "machine")}, None),
    "months": ({"a.csv": MACHINES["pump_1"][:300], "b.csv": MACHINES["pump_1"][250:]}, None),
    "duplicate rows": ({"a.csv": pd.concat([MACHINES["pump_1"].assign(mode=np.arange(ROW_COUNT) % 3)] * 2)}, None),
}


def test_machines_that_would_be_averaged_are_refused_with_their_column():
    with pytest.raises(ValueError, match=r"If 'pump' names a sensor.*use group_by"):
        adc.detect(stack_machines(NUMBERED_MACHINES, "pump"))


@pytest.mark.parametrize(("contents", "option"), HINT_CASES.values(), ids=HINT_CASES)
def test_a_fleet_is_recognized_and_one_site_is_not(contents, option, tmp_path):
    sentences = describe_possible_fleet(
        read_files([write_files(tmp_path, contents)], None, ReaderOptions(average_duplicates=True))
    )
    assert len(sentences) == bool(option)
    assert all("4 similar machines" in text and text.endswith(f"--group-by {option}.") for text in sentences)
