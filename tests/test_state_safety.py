"""A killed run, or two runs at once, lose no event and duplicate none."""

import contextlib
import io
import itertools
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from daily_plant import TRAINING_ROWS, make_eventful_plant

import ad_companion as adc
from ad_companion.app.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is not available")

PLANT = make_eventful_plant()
DETECT = ["detect", "plant.csv", "--method", "spc", "--train", str(TRAINING_ROWS), "--state", "state", "--json"]
ANNOTATE = ["annotate", "state", "--as", "maintenance", "--start", "2024-02-11", "--end", "2024-02-12"]
WRITE_STATEMENTS = ("CREATE", "INSERT", "REPLACE", "UPDATE", "DELETE", "COMMIT")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_until_killed(arguments, write_index):
    """Run a command in a child that gets SIGKILL before its write of this index. Return whether it did, and its output.

    A write is a SQL statement that changes the database, or an operation on a file. With a cache of two pages, SQLite
    changes the file before the commit, so the next run has to roll a journal back.
    """
    if process_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0, Path("stdout.txt").read_text()
    counter = itertools.count()
    connect = sqlite3.connect

    def count_write():
        if next(counter) == write_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def add_write_count(operation):
        return lambda *args, **kwargs: count_write() or operation(*args, **kwargs)

    def connect_with_trace(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute("PRAGMA cache_size = 2")
        connection.set_trace_callback(
            lambda statement: statement.lstrip().startswith(WRITE_STATEMENTS) and count_write()
        )
        return connection

    try:
        signal.alarm(60)
        sys.stdout = Path("stdout.txt").open("w")  # noqa: SIM115
        sqlite3.connect = connect_with_trace
        for owner, name in (os, "replace"), (Path, "write_bytes"), (Path, "touch"):
            setattr(owner, name, add_write_count(getattr(owner, name)))
        os._exit(main(arguments))
    finally:
        os._exit(1)


def run_command(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0
    return output.getvalue()


def parse_changes(output):
    """Return the JSON objects in the `output` of one run, by id and revision."""
    return {(event["event"], event["revision"]): event for event in json.loads(output or "[]")}


def read_state():
    with contextlib.closing(sqlite3.connect("state/state.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        queries = ["SELECT * FROM events", "SELECT name, first_time, last_time, row_count FROM blocks ORDER BY 1, 2"]
        queries += ["SELECT time, sensor FROM revised_readings", "SELECT id, kind FROM annotations"]
        tables = [connection.execute(query).fetchall() for query in queries]
    return tables, [Path("state", name).read_bytes() for name in ("events.csv", "scores.csv")]


def prepare_run(scenario):
    """Write the input and the directory "initial", and return the command to kill."""
    Path("state").mkdir()
    if scenario != "first run":
        earlier = PLANT[:1050].copy()
        earlier.iloc[1040, 3] += 900 * (scenario == "correction")
        earlier.to_csv("plant.csv")
        run_command(DETECT)
    PLANT[: 1050 if scenario == "annotation" else 1350].to_csv("plant.csv")
    shutil.copytree("state", "initial")
    return ANNOTATE if scenario == "annotation" else DETECT


def finish_run(command):
    if command is ANNOTATE:
        run_command(ANNOTATE)
    return parse_changes(run_command(DETECT))


@requires_fork
@pytest.mark.parametrize(
    ("scenario", "stride"),
    [
        ("next day", 6),
        *(
            pytest.param(name, 1, marks=pytest.mark.slow)
            for name in ("first run", "next day", "correction", "annotation")
        ),
    ],
)
def test_a_kill_at_any_write_loses_nothing_and_duplicates_nothing(scenario, stride):
    command = prepare_run(scenario)
    expected_changes = finish_run(command)
    expected_state = read_state()
    assert expected_changes
    for write_index in itertools.count(step=stride):
        shutil.rmtree("state")
        shutil.copytree("initial", "state")
        is_killed, output = run_until_killed(command, write_index)
        printed = parse_changes(output) if command is DETECT else {}
        reprinted = finish_run(command)
        assert printed | reprinted == expected_changes
        assert not (printed and reprinted) or (
            is_killed and printed == reprinted
        )  # killed between printing and marking
        assert read_state() == expected_state
        if not is_killed:
            break
    assert write_index > 25


def test_concurrent_runs_report_each_event_once():
    PLANT[:1350].to_csv("plant.csv")
    command = [sys.executable, "-c", "import sys; from ad_companion.app.cli import main; sys.exit(main())", *DETECT]
    processes = [subprocess.Popen([*command, "--exit-code"], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [parse_changes(process.communicate(timeout=300)[0]) for process in processes]
    expected = adc.detect("plant.csv", method="spc", train=TRAINING_ROWS)
    assert sorted(process.returncode for process in processes) == [0, 3]
    assert sorted(map(len, outputs)) == [0, len(expected.events)]
    assert len(pd.read_csv("state/scores.csv")) == len(expected.scores)


def test_changes_are_reported_again_if_the_results_could_not_be_written(monkeypatch, capsys):
    PLANT[:1350].to_csv("plant.csv")
    with monkeypatch.context() as patch:
        patch.setattr("ad_companion.app.result.render_report", lambda _: Path("absent").read_text())
        assert main(DETECT) == 1
    assert capsys.readouterr().out == ""
    assert {event["change"] for event in parse_changes(run_command(DETECT)).values()} == {"new"}
