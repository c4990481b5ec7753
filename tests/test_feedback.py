"""`ad-companion annotate`: each kind has its effect, hides no other fault, and can be undone."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from daily_plant import TRAINING_ROWS, assert_same_events, assert_same_scores, make_eventful_plant

import ad_companion as adc
from ad_companion.app.cli import main

HEALTHY = make_sensor_readings(4200, columns=6, step="15min").round(3)
STDS = HEALTHY.std()
TIMES = HEALTHY.index
PLANT = make_eventful_plant()


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def plant_state(tmp_path_factory):
    directory = tmp_path_factory.mktemp("state")
    adc.detect(PLANT[:2500], train=TRAINING_ROWS, state=directory)
    return directory


@pytest.fixture
def state(plant_state):
    return shutil.copytree(plant_state, "state")


def add_offsets(*faults):
    """Return the healthy rows with each fault: its start, its row count, its sensor and its offset in std."""
    frame = HEALTHY.copy()
    for start, row_count, name, offset in faults:
        frame.loc[TIMES[start : start + row_count], name] += offset * STDS[name]
    return frame


def find_event(events, time, source="model"):
    (event_id,) = events.index[(events["start"] <= time) & (events["end"] >= time) & (events["source"] == source)]
    return event_id


def read_history():
    return adc.detect(state="state", since="2000-01-01")


@pytest.mark.parametrize("method", ["auto", "pca"])
def test_a_false_alarm_dismisses_its_repeats_but_no_different_fault(method):
    repeats = [(start, 6, "s1", -4) for start in (2100, 2400, 2600)]
    different = {
        "larger": (2800, 6, "s1", -9),
        "opposite": (3000, 6, "s1", 4),
        "another sensor": (3200, 6, "s3", -4),
        "with another sensor": (3400, 6, "s4", 5),
        "longer": (3600, 150, "s1", -4),
    }
    frame = add_offsets(*repeats, *different.values(), (3400, 6, "s1", -4))
    first = adc.detect(frame[:2300], method=method, train=2000, state="state")
    adc.annotate("state", "false-alarm", event=find_event(first.events, TIMES[2103]))
    result = adc.detect(frame, state="state")
    scores = result.scores
    for start, row_count, _, _ in repeats[1:]:
        assert not scores["alarm"][TIMES[start] : TIMES[start + row_count]].any()
        assert scores["source"][TIMES[start + 3]] == "dismissed"
    detected = [
        name
        for name, (start, row_count, _, _) in different.items()
        if scores["alarm"][TIMES[start] : TIMES[start + row_count]].any()
    ]
    assert detected == list(different)
    assert result.events["annotation"][find_event(result.events, TIMES[2103])] == "false-alarm"


@pytest.mark.parametrize(
    ("source", "start", "stop"), [("range", 1000, 1001), ("stuck", 1300, 1390), ("silent", 1500, 1560)]
)
def test_a_false_alarm_of_a_check_accepts_its_repeat_but_not_a_worse_one(source, start, stop):
    first = adc.detect(PLANT[:1600], method="spc", train=TRAINING_ROWS, state="state")
    adc.annotate("state", "false-alarm", event=find_event(first.events, PLANT.index[stop - 1], source))
    later = pd.concat([PLANT[900:950], PLANT[start:stop], PLANT[900:950], *[PLANT[start:stop]] * 3, PLANT[900:950]])
    if source == "range":
        later.iloc[101:104, 0] *= 10
    later.index = pd.date_range(PLANT.index[1600], periods=len(later), freq="h")
    changes = adc.detect(later, state="state").changes.query(f"source == '{source}'")
    assert len(changes) == 1 and changes["start"].item() >= later.index[100 + stop - start]


@pytest.mark.parametrize(
    ("start", "end"),
    [("2024-01-10", "2024-01-11"), ("2024-02-15 18:00", "2024-02-18 00:00")],
    ids=["training", "scored"],
)
def test_maintenance_is_neither_scored_nor_trained_on(start, end):
    results = []
    for name, factor in ("first", 0.5), ("second", 3):
        frame = PLANT[:1250].copy()
        frame.loc[start:end] *= factor
        adc.detect(frame, train=TRAINING_ROWS, state=name)
        adc.annotate(name, "maintenance", start=start, end=end)
        results.append(adc.detect(state=name, since="2000-01-01"))
    assert_same_scores(*results)
    assert_same_events(*(result.events for result in results))
    scores = results[0].scores["score"]
    assert scores[start:end].isna().all() and scores.drop(scores[start:end].index)[400:].notna().all()
    assert "silent" not in set(results[0].events["source"])


def test_planned_maintenance_of_one_sensor_leaves_the_others_monitored():
    adc.detect(PLANT[:900], train=TRAINING_ROWS, state="state")
    adc.annotate("state", "maintenance", start="2024-02-11", end="2024-02-20", sensors="s0")
    result = adc.detect(PLANT[900:1250], state="state")
    names = set(result.events[result.events["start"].between("2024-02-11", "2024-02-20")]["variable 1"])
    assert "s1" in names and "s0" not in names
    result.monitor.save("monitor.adc")
    assert adc.load_monitor("monitor.adc").site_.variables["s0"].frozen == result.monitor.site_.variables["s0"].frozen


CHANGES = {
    "offset": lambda readings: readings + 4 * STDS["s2"],
    "large offset": lambda readings: readings - 30 * STDS["s2"],
    "gain": lambda readings: readings.mean() + 2.5 * (readings - readings.mean()),
    "noise": lambda readings: readings + np.random.default_rng(0).normal(0, 1.2 * STDS["s2"], len(readings)),
}


@pytest.mark.parametrize(("change", "method"), [*((change, "auto") for change in CHANGES), ("offset", "pca")])
def test_a_new_normal_ends_the_alarm_and_later_faults_are_found(change, method):
    frame = add_offsets((2350, 40, "s4", 4), (3500, 40, "s4", 4))  # the first is inside the new normal
    frame.loc[TIMES[2200] :, "s2"] = CHANGES[change](frame["s2"][2200:])
    frame.loc[TIMES[3900:3940], "s2"] -= 4 * frame["s2"][2200:].std()
    before = adc.detect(frame[:2600], method=method, train=2000, state="state")
    assert before.scores["alarm"][TIMES[2450] :].mean() > 0.3
    adc.annotate("state", "new-normal", start=TIMES[2200], sensors="s2")
    result = adc.detect(frame, state="state")
    alarms = result.scores["alarm"]
    assert alarms[TIMES[2600] : TIMES[3499]].mean() < 0.03
    assert alarms[TIMES[3500:3540]].mean() > 0.7 and alarms[TIMES[3900:3940]].mean() > 0.7
    assert result.events["end"][result.events["start"] < TIMES[2600]].max() < TIMES[2620]


def test_a_new_normal_of_an_event_takes_its_sensors_and_reaches_the_saved_monitor(state):
    event_id = adc.detect(state=state).events.query("open").index.item()
    feedback = adc.annotate(state, "new-normal", event=event_id)
    assert "refitted for 's5'" in str(feedback)
    adc.detect(state=state).write("exported")
    expected = adc.detect(PLANT[2500:], state=state).scores[PLANT.index[2500] :]
    actual = adc.detect(PLANT[2500:], model="exported/monitor.adc").scores
    np.testing.assert_allclose(actual["score"], expected["score"], rtol=1e-4)
    assert expected["alarm"][:90].mean() < 0.1


@pytest.mark.parametrize("first_row", [2100, 2200])
def test_a_state_from_a_saved_model_learns_a_new_normal_from_its_own_rows(first_row):
    frame = add_offsets((2200, 2000, "s2", 4), (3500, 40, "s4", 4))
    adc.detect(frame[:first_row], train=2000).write("first")
    adc.detect(frame[first_row:3000], model="first/monitor.adc", state="state")
    adc.annotate("state", "new-normal", start=TIMES[2200], sensors="s2")
    alarms = adc.detect(frame[3000:], state="state").scores["alarm"]
    assert alarms[TIMES[3000] : TIMES[3499]].mean() < 0.05 and alarms[TIMES[3500:3540]].mean() > 0.7


def test_a_false_alarm_of_a_grouped_range_event_accepts_all_its_sensors():
    frame = add_offsets(*[(start, 1, name, 40) for start in (2100, 2400) for name in ("s0", "s1", "s2", "s3")])
    first = adc.detect(frame[:2300], method="spc", train=2000, state="state")
    adc.annotate("state", "false-alarm", event=find_event(first.events, TIMES[2100], "range"))
    assert "range" not in set(adc.detect(frame[:2500], state="state").changes["source"])


def test_undoing_every_kind_restores_the_scores_the_events_and_their_ids(state):
    first = adc.detect(state=state)
    spike_id = find_event(first.events, PLANT.index[1110])
    feedbacks = [
        adc.annotate(state, "confirmed", event=spike_id),
        adc.annotate(state, "false-alarm", event=spike_id),
        adc.annotate(state, "maintenance", start="2024-01-05", end="2024-01-06"),
        adc.annotate(state, "maintenance", event=find_event(first.events, PLANT.index[1350], "stuck")),
        adc.annotate(state, "new-normal", event=first.events.query("open").index.item()),
    ]
    annotated = adc.detect(PLANT[2500:], state=state)
    assert "withdrawn" in set(annotated.changes["change"]) and len(annotated.annotations) == 5
    for feedback in feedbacks:
        adc.undo_annotation(state, feedback.id)
    history = read_history()
    expected = adc.detect(PLANT, train=TRAINING_ROWS)
    assert_same_scores(history, expected)
    assert_same_events(history.events, expected.events)
    assert history.events["start"][first.events.index].equals(first.events["start"])
    assert adc.list_annotations(state)["undone"].notna().tolist() == [True] * 5


def test_a_longer_training_period_supersedes_an_earlier_new_normal(state):
    adc.annotate(state, "new-normal", start="2024-02-20", end="2024-02-22", sensors="s0")
    result = adc.detect(state=state, train="2024-03-01")
    assert_same_scores(result, adc.detect(PLANT[:2500], train="2024-03-01"))


def test_the_command_logs_once_rewrites_the_report_and_leaves_the_changes_to_detect(state, capsys):
    assert main(["detect", "--state", state]) == 0
    options = ["--start", "2024-01-13", "--end", "2024-01-13", "--as", "maintenance", "--comment", "cable"]
    for _ in range(2):
        assert main(["annotate", state, *options]) == 0
    assert "already says that" in capsys.readouterr().out
    assert 1 not in pd.read_csv(Path(state, "events.csv"), index_col=0).index
    assert main(["annotate", state]) == 0
    assert capsys.readouterr().out.count("cable") == 1
    assert adc.detect(state=state).changes["change"][1] == "withdrawn"
    assert adc.detect(PLANT[2500:2510], state=state).changes["change"][1] == "withdrawn"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--event 999 --as confirmed", "no event 999"),
        ("--event 2", "Say what it was"),
        ("--event 2 --as wrong", "--as"),
        ("--event 2 --start 2024-02-01 --as confirmed", "not both"),
        ("--as maintenance --start 2024-02-01", "a start and an end"),
        ("--as maintenance --start 01/02/2024 --end 2024-02-03", "not a time such as"),
        ("--as maintenance --start 2024-02-05 --end 2024-02-03", "is after end"),
        ("--as maintenance --start 2024-02-01T00:00+01:00 --end 2024-02-03", "UTC offset"),
        ("--as maintenance --event 2 --sensors s9", "no sensor 's9'"),
        ("--as maintenance --start 2023-01-01 --end 2024-03-01", "enough training rows"),
        ("--as false-alarm --start 2024-01-01 --end 2024-01-02", "no event in that period"),
        ("--as new-normal --start 2024-01-05", "after the training period"),
        ("--as new-normal --start 2024-03-01T00:00 --end 2024-03-01T05:00", "needs 30 readings"),
        ("--undo 4", "no active annotation 4"),
    ],
)
def test_a_bad_annotation_prints_one_line_and_changes_nothing(state, capsys, options, message):
    expected = Path(state, "state.sqlite").read_bytes()
    assert main(["annotate", state, *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert Path(state, "state.sqlite").read_bytes() == expected


def test_annotating_a_directory_without_a_state_creates_nothing():
    with pytest.raises(FileNotFoundError, match="no state in"):
        adc.annotate("absent", "confirmed", event=1)
    assert not Path("absent").exists()
