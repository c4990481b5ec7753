"""`detect --state`: daily runs equal one run, whatever arrives and however it is divided."""

import json
import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from daily_plant import TRAINING_ROWS, assert_same_events, assert_same_scores, make_eventful_plant
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.ensemble import IsolationForest

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.app.operation.store import Store
from ad_companion.app.training import TrainingIncompleteError
from ad_companion.data.preprocessing.preprocessor import Preprocessor
from ad_companion.data.sim_site import simulate_site

PLANT = make_eventful_plant()
OPTIONS = {"method": "spc", "budget": "1/week", "train": TRAINING_ROWS}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def query(statement, state="state"):
    with closing(sqlite3.connect(Path(state, "state.sqlite"), autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def read_history(state="state"):
    return adc.detect(state=state, since="2000-01-01")


def make_irregular_plant():
    """Return the plant with jittered times in a zone, a counter, a slow sensor and one reported by exception."""
    rng = np.random.default_rng(1)
    frame = PLANT.assign(meter=rng.uniform(1, 2, len(PLANT)).cumsum())
    frame["slow"] = pd.Series(rng.normal(size=len(frame)), frame.index)[::6]
    valve = pd.Series(rng.normal(size=len(frame)).cumsum() // 2, frame.index)
    frame["valve"] = valve.where(valve.diff() != 0)
    frame.index += pd.to_timedelta(rng.integers(0, 60, len(frame)), "s")
    return frame.tz_localize("UTC").tz_convert("Europe/Paris")


CASES = {
    "auto": (PLANT, {"train": TRAINING_ROWS}),
    "persistence": (PLANT, OPTIONS | {"persistence": 3, "cooldown": 5}),
    "irregular": (make_irregular_plant(), {"train": "2024-02-01"}),
    "rules": (
        simulate_site(rows=2900, step="30min", seed=3).readings,
        {"site": "sim-site", "method": "fads", "train": 900},
    ),
}


@cache
def run_once(case):
    frame, options = CASES[case]
    return adc.detect(frame, **options)


def check_any_split(case, cuts, overlaps):
    frame, options = CASES[case]
    bounds = [0, *sorted(cuts), len(frame)]
    reported = {}
    with tempfile.TemporaryDirectory() as state:
        for (start, stop), overlap in zip(pairwise(bounds), overlaps, strict=False):
            rows = frame[max(start - (overlap or 0), 0) : stop]
            try:
                result = adc.detect(rows, state=state, **options)
            except TrainingIncompleteError:
                continue
            for event_id, change in result.changes.iterrows():
                assert (change["change"] == "new") == (event_id not in reported)
                reported[event_id] = change
            if overlap is None:
                assert adc.detect(rows, state=state).changes.empty
        history = read_history(state)
    assert_same_events(history.events, run_once(case).events)
    assert_same_scores(history, run_once(case))
    latest_reports = pd.DataFrame(reported.values()).query("change != 'withdrawn'").sort_index()
    assert (
        latest_reports[["start", "end", "alarms", "open"]].to_dict()
        == history.events[["start", "end", "alarms", "open"]].to_dict()
    )


# A cut is anywhere, or in one of the plant's faults. An overlap of None repeats the run; 5000 is a growing file.
CUTS = st.sets(
    st.integers(50, 2850) | st.sampled_from([1001, 1110, 1310, 1340, 1503, 1530, 1652, 1760, 2000, 2610]),
    min_size=2,
    max_size=5,
)
OVERLAPS = st.lists(st.sampled_from([0, 7, None, 5000]), min_size=6, max_size=6)


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=3, phases=[Phase.generate])
@given(cuts=CUTS, overlaps=OVERLAPS)
def test_any_split_with_repeats_gives_the_events_of_one_run(case, cuts, overlaps):
    check_any_split(case, cuts, overlaps)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@settings(max_examples=30, phases=[Phase.generate])
@given(cuts=CUTS, overlaps=OVERLAPS)
def test_many_splits_give_the_events_of_one_run(case, cuts, overlaps):
    check_any_split(case, cuts, overlaps)


def test_the_plant_has_events_of_every_source_and_one_for_the_dropout():
    events = run_once("auto").events
    assert set(events["source"]) == {"model", "code", "range", "stuck", "silent"}
    (dropout,) = events.query("source == 'silent'").to_dict("records")
    assert [dropout[f"variable {rank}"] for rank in (1, 2, 3)] == ["s3", "s4", "s5"]
    assert events.query("open")["variable 1"].tolist() == ["s5"]
    assert "rules" in set(run_once("rules").events["source"])


def test_a_lasting_fault_keeps_its_id_and_is_new_only_once():
    fault_ids = []
    changes = []
    for end in "2024-04-08", "2024-04-09", "2024-04-10":
        result = adc.detect(PLANT[:end], train=TRAINING_ROWS, state="state")
        (fault_id,) = result.events.query("open and `variable 1` == 's5'").index
        fault_ids.append(fault_id)
        changes.append(result.changes["change"][fault_id])
    assert len(set(fault_ids)) == 1
    assert changes == ["new", "changed", "changed"]


def test_the_default_training_period_does_not_grow_with_the_file():
    periods = [adc.detect(PLANT[:end], method="spc", state="state").training_period for end in (900, 2900)]
    assert periods == [(PLANT.index[0], PLANT.index[299])] * 2


def test_running_twice_changes_no_file_and_no_table(capsys):
    PLANT[:1200].to_csv("plant.csv")
    arguments = ["detect", "plant.csv", "--method", "spc", "--state", "state", "--json", "--exit-code"]
    assert main(arguments) == 3
    PLANT[:1700].to_csv("plant.csv")
    snapshots = []
    for expected_status in 3, 0:
        capsys.readouterr()
        assert main(arguments) == expected_status
        with closing(sqlite3.connect("state/state.sqlite")) as connection:
            files = [Path("state", name).read_bytes() for name in ("report.html", "scores.csv", "events.csv")]
            snapshots.append((list(connection.iterdump()), files))
    assert snapshots[0] == snapshots[1]
    assert capsys.readouterr().out == "[]\n"


@pytest.mark.parametrize("row", [100, 1250, 1790], ids=["training", "before the checkpoints", "last run"])
def test_late_and_corrected_readings_are_reported_and_applied(row):
    damaged = PLANT[:1800].copy()
    damaged.iloc[row, 2] += 500
    damaged = damaged.drop(damaged.index[row + 2])
    for end in 1400, 1700, 1800:
        adc.detect(damaged[: PLANT.index[end - 1]], state="state", **OPTIONS | {"train": "2024-02-01"})
    result = adc.detect(PLANT[:1900], state="state")
    notes = " ".join(result.notes)
    assert "6 late readings" in notes and "1 corrected reading of 's2'" in notes
    assert query("SELECT sensor, old_value FROM revised_readings WHERE old_value NOT NULL") == [
        ("s2", damaged.iloc[row, 2])
    ]
    assert "withdrawn" in set(result.changes["change"])
    expected = adc.detect(PLANT[:1900], **OPTIONS | {"train": "2024-02-01"})
    assert_same_events(result.events, expected.events)
    assert_same_scores(read_history(), expected)


def record_row_counts(function, row_counts):
    def call(*arguments):
        result = function(*arguments)
        row_counts.append(len(getattr(result, "times", result)))
        return result

    return call


def test_a_daily_run_reads_and_scores_no_more_after_two_years_than_after_two_months(monkeypatch):
    frame = pd.concat([PLANT[:TRAINING_ROWS]] * 22).set_axis(
        pd.date_range("2020", periods=22 * TRAINING_ROWS, freq="h")
    )
    row_counts = {}
    for day_count in 60, 730:
        end = 24 * day_count
        adc.detect(frame[:end], state=str(day_count), **OPTIONS)
        sizes = row_counts[day_count] = []
        with monkeypatch.context() as patch:
            for owner, name in (Store, "read_rows"), (Preprocessor, "advance"):
                patch.setattr(owner, name, record_row_counts(getattr(owner, name), sizes))
            adc.detect(frame[end : end + 24], state=str(day_count))
    assert max(row_counts[730]) <= 1000 and sum(row_counts[730]) <= 1.1 * sum(row_counts[60])


def test_a_changed_option_is_applied_to_the_whole_history_and_keeps_the_ids():
    first = adc.detect(PLANT[:1400], state="state", **OPTIONS)
    Path("site.toml").write_text("".join(f"variables.{name}.unit = 'bar'\n" for name in PLANT))
    result = adc.detect(PLANT[1400:1450], "site.toml", state="state")
    assert "since site changed" in " ".join(result.notes)
    assert result.events["start"][first.events.index].equals(first.events["start"])
    assert set(result.events["unit 1"]) == {"bar"}
    result = adc.detect(state="state", exclude="s0")
    assert_same_events(result.events, adc.detect(PLANT[:1450], "site.toml", exclude="s0", **OPTIONS).events)


def test_a_state_can_start_from_a_saved_model():
    adc.detect(PLANT[:1200], **OPTIONS).write("first")
    for rows in PLANT[1200:1320], PLANT[1320:1700]:
        result = adc.detect(rows, model="first/monitor.adc", state="state")
    expected = adc.detect(PLANT[:1700], **OPTIONS).scores[1200:]
    np.testing.assert_allclose(result.scores[["score", "threshold"]], expected[["score", "threshold"]], rtol=1e-6)


def test_a_day_without_a_sensor_or_with_a_new_one_is_scored_and_noted():
    adc.detect(PLANT[:900], state="state", **OPTIONS)
    result = adc.detect(PLANT[900:950].rename(columns={"s1": "spare"}), state="state")
    notes = " ".join(result.notes)
    assert "no column for 's1'" in notes and "not monitored, since training had no readings of them: 'spare'" in notes
    assert ["silent", "s1", True] in result.changes[["source", "variable 1", "open"]].to_numpy().tolist()


def test_the_date_order_of_the_first_file_reads_an_ambiguous_day():
    for name, rows in ("first.csv", PLANT[:"2024-02-04"]), ("day.csv", PLANT["2024-02-05":"2024-02-05"]):
        rows.to_csv(name, date_format="%d/%m/%Y %H:%M")
        result = adc.detect(name, method="spc", state="state")
    assert result.scores.index[-1] == pd.Timestamp("2024-02-05 23:00")


def test_a_shutdown_of_months_is_scored_like_one_run():
    frame = PLANT[:1400].set_axis(PLANT.index[:1400] + pd.Timedelta("200D") * (np.arange(1400) // 950))
    for rows in frame[:950], frame[950:]:
        result = adc.detect(rows, state="state", train=TRAINING_ROWS)
    assert_same_events(result.events, adc.detect(frame, train=TRAINING_ROWS).events)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (make_eventful_plant(seed=1)[:1000], {}, "another machine"),
        (PLANT[900:950].tz_localize("UTC"), {}, "time zone"),
        (PLANT[900:950].shift(freq="73000D"), {}, "jump into the future"),
        (PLANT[900:950].add_prefix("other "), {}, "none of the state's sensors"),
        (PLANT[900:950], {"train": "2031-01-01"}, "no test period"),
        (PLANT[900:950], {"exclude": "s9"}, "no column 's9'"),
        (PLANT[900:950], {"since": "yesterday"}, "not a time such as"),
        (PLANT[900:950], {"method": adc.Borrowed(IsolationForest())}, "must save its method"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_leaves_the_state_unchanged(rows, options, message):
    adc.detect(PLANT[:900], state="state", **OPTIONS)
    expected = Path("state/state.sqlite").read_bytes()
    with pytest.raises(ValueError, match=message):
        adc.detect(rows, state="state", **options)
    assert Path("state/state.sqlite").read_bytes() == expected


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "newer release"),
        ("PRAGMA application_id = 7", "another program"),
        (None, "not a database"),
    ],
)
def test_an_unusable_database_gives_one_line(capsys, statement, message):
    adc.detect(PLANT[:900], state="state", **OPTIONS)
    query(statement) if statement else Path("state/state.sqlite").write_text("notes " * 100)
    assert main(["detect", "--state", "state"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_rows_inside_the_training_period_are_stored_for_a_later_run(capsys):
    PLANT[:300].to_csv("plant.csv")
    assert main(["detect", "plant.csv", "--train", "2024-02-01", "--state", "state", "--json", "--exit-code"]) == 0
    output = capsys.readouterr()
    assert output.out == "[]\n" and "a later run will continue" in output.err


def test_names_and_comments_stay_text_in_the_json_and_the_sql(capsys):
    names = ["'); DROP TABLE events; --", '"quoted" \\ ünï', "?", ":name", "<b>", "=1+1"]
    PLANT[:1200].set_axis(names, axis=1).to_csv("plant.csv")
    assert main(["detect", "plant.csv", "--train", "800", "--state", "state", "--json"]) == 0
    events = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert {event["variable 1"] for event in events} >= set(names[:2])
    assert query("SELECT id, record ->> 'variable 1' FROM events") == [
        (event["event"], event["variable 1"]) for event in events
    ]
    adc.annotate("state", "maintenance", event=2, sensors=names[0], comment=names[0])
    assert query("SELECT comment FROM annotations") == [(names[0],)]


def test_a_day_that_is_exported_in_kilowatts_is_converted_to_the_watts_of_the_state():
    adc.detect(PLANT[:900].assign(s3=PLANT["s3"].astype(str) + " W"), state="state", **OPTIONS)
    result = adc.detect(PLANT[900:950].assign(s3=(PLANT["s3"] / 1000).map("{:.6f} kW".format)), state="state")
    np.testing.assert_allclose(result.raw["s3"][-50:], PLANT["s3"][900:950])
    assert result.units["s3"] == "W"
