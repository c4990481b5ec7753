"""`ad-companion detect` and `init`, as users run them."""

import csv
import errno
import ntpath
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import load_real_dataset, make_sensor_readings

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.screening import screen, with_codes
from ad_companion.data.sim_site import simulate_site
from ad_companion.data.site.schema import read_site
from ad_companion.data.site.variables import Variable

MARKUP_NAMES = ["<script>alert(1)</script>", "=SUM(A1)", "<img src=x onerror=alert(2)>", "flow"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_plant(step="1h"):
    """Return 1,500 rows with a spike in s0 at row 1000, and a dip in s1 at row 1200."""
    frame = make_sensor_readings(1500, step=step).round(3)
    frame.iloc[1000, 0] += 25 * frame["s0"].std()
    frame.iloc[1200, 1] -= 20 * frame["s1"].std()
    return frame


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_scores(directory="anomalies"):
    return pd.read_csv(f"{directory}/scores.csv", index_col=0)


def read_events(directory="anomalies"):
    return pd.read_csv(f"{directory}/events.csv", index_col=0)


def read_directory(directory="anomalies"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(("step", "period", "step_text"), [("1h", "30 days", "1 h"), ("1s", "hour", "1 s")])
def test_detect_without_options_attributes_the_faults_and_reports_its_defaults(capsys, step, period, step_text):
    frame = make_plant(step)
    frame.to_csv("plant.csv")
    assert run_command("detect", "plant.csv") == 0
    output = capsys.readouterr().out
    assert f"no more than 1 false alarm per {period}." in output
    assert f"Auto monitored 4 variables on a grid of {step_text}. It was trained on 2024-01-01 00:00 to" in output
    scores = read_scores()
    assert list(scores["period"].value_counts()) == [1000, 500]
    assert not scores["alarm"][:500].any()
    for row_index, name, direction in [(1000, "s0", "high"), (1200, "s1", "low")]:
        time = str(frame.index[row_index])
        (event,) = read_events().query(f"source == 'model' and start <= '{time}' <= end").to_dict("records")
        assert (event["variable 1"], event["direction 1"]) == (name, direction)
        assert event["confidence"] > 0.9


@pytest.mark.parametrize("method", ["auto", "fads"])
def test_budget_sets_the_number_of_false_alarms(capsys, method):
    make_sensor_readings(9000, step="1h").to_csv("plant.csv")  # 36 weeks follow the training period
    event_counts = {}
    for budget in ("2/week", "1 per 30 days"):
        assert run_command("detect", "plant.csv", "--method", method, "--budget", budget) == 0
        event_counts[budget] = len(read_events())
    assert 18 < event_counts["2/week"] <= 72
    assert event_counts["1 per 30 days"] <= 12
    assert "no more than 2 false alarms per week" in capsys.readouterr().out


def test_seasonal_drift_keeps_the_false_alarm_rate_low():
    simulate_site(rows=365 * 48, step="30min", seed=7, faults=0).readings.to_csv("chapel.csv")
    result = adc.detect("chapel.csv")
    assert result.events["source"].eq("model").sum() <= 2 * 35  # the budget is one a week, for eight months
    assert result.scores["alarm"][~result.training].mean() < 0.1


def test_summary_opens_with_no_anomalies_if_there_are_no_events():
    frame = make_sensor_readings(900, step="1h")
    frame.iloc[:] = np.tile(np.vstack([frame[:150], frame[:150][::-1]]), (3, 1))  # the training rows, repeated
    frame.to_csv("plant.csv")
    result = adc.detect("plant.csv")
    result.write("anomalies")
    assert result.summary[0] == "No anomalies were found in 600 scored rows."
    assert read_events().empty
    assert result.summary[0] in Path("anomalies/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("train", ["2024-01-26", "0.4", "40%", "600"])
def test_train_option_ends_training_in_the_time_zone_of_the_files(train):
    make_plant().tz_localize("+09:00").to_csv("plant.csv")
    assert run_command("detect", "plant.csv", "--train", train, "--method", "spc") == 0
    assert read_scores().query("period == 'judged'").index[0] == "2024-01-26 00:00:00+09:00"


def test_reader_options_reach_the_reader_and_the_draft():
    make_plant().to_csv("plant.csv", sep=";", decimal=",", date_format="%d/%m/%Y %H:%M")
    options = ["--skip-lines", 2, 3, "--time-zone", "Asia/Tokyo", "--date-order", "dmy", "--no-prefix-files"]
    assert run_command("detect", "plant.csv", "--method", "spc", *options) == 0
    assert read_scores().index[0] == "2024-01-01 02:00:00+09:00"
    assert run_command("init", "plant.csv", *options) == 0
    site = read_site("site.toml")
    assert (site.skip_lines, site.time_zone, site.date_order, site.prefix_files) == ([2, 3], "Asia/Tokyo", "dmy", False)
    assert "separator" not in site.model_fields_set


def test_later_rows_and_labels_change_neither_the_model_nor_earlier_scores():
    frame = make_plant().assign(anomaly=0)
    frame.to_csv("first.csv")
    frame.iloc[1300:, :4] = -9999
    frame.iloc[1000, 4] = 1
    frame.iloc[1100:1300, 2] *= 50
    frame.to_csv("second.csv")
    first = adc.detect("first.csv")
    second = adc.detect("second.csv")
    assert "anomaly" not in second.monitor.detector_.columns_
    assert second.metrics["event recall"] == 1
    assert first.scores[["score", "threshold"]][:1100].equals(second.scores[["score", "threshold"]][:1100])


def test_screening_reports_faulty_training_readings_and_hides_them_from_the_detector():
    frame = make_plant()
    frame.iloc[100:110, 0] = -7999
    frame.iloc[200, 1] = 1e5
    frame.iloc[300:360, 2] = frame.iloc[300, 2]
    frame.to_csv("plant.csv")
    result = adc.detect("plant.csv")
    training_events = result.events[result.events["end"] < frame.index[500]]
    actual = training_events[["source", "variable 1", "alarms"]].to_numpy().tolist()
    assert actual == [["code", "s0", 10], ["range", "s1", 1], ["stuck", "s2", 59]]
    assert result.scores["alarm"].iloc[[1000, 1200]].all()
    assert any("-7999" in sentence for sentence in result.summary)


def test_screening_accepts_rain_switches_saturation_and_a_daily_pump():
    rng = np.random.default_rng(0)
    row_indices = np.arange(5000)
    frame = pd.DataFrame(
        {
            "rain": rng.lognormal(0, 2, 5000) * (rng.random(5000) < 0.1),
            "switch": row_indices // 700 % 2 * 1.0,
            "humidity": (90 + 20 * np.sin(row_indices / 50) + rng.normal(size=5000)).clip(max=99.5),
            "pump": rng.normal(size=5000) + 80 * (row_indices % 144 == 0),
            "counts": rng.integers(9900, 10_100, 5000) * 1.0,
        },
        make_sensor_readings(5000).index,
    )
    issues = screen(frame, with_codes(frame, {}))
    assert [(issue.readings.name, issue.recurring) for issue in issues] == [("pump", True)]


def test_summary_reports_an_inactive_or_stuck_sensor():
    frame = make_plant().assign(s0=make_sensor_readings(1500)["s0"].to_numpy())[["s0"]]
    frame.to_csv("first.csv")
    adc.detect("first.csv").write("anomalies")
    for fill_value, expected in [(np.nan, "stopped reporting"), (frame["s0"].iloc[99], "faulty readings")]:
        frame.mask(np.arange(1500)[:, None] >= 100, fill_value).to_csv("later.csv")
        summary = " ".join(adc.detect("later.csv", model="anomalies/monitor.adc").summary)
        assert expected in summary
        assert "No anomalies" not in summary
        assert ("outage" in summary) == np.isnan(fill_value)


@pytest.mark.parametrize("variable", ["{}", "{ low = 0 }", "{ low = 0, high = 999, corrections = [{ offset = 0.1 }] }"])
def test_site_variable_keys_do_not_hide_a_range_fault(variable):
    frame = make_plant()
    frame.iloc[100, 3] = 1e5
    frame.to_csv("plant.csv")
    Path("site.toml").write_text(f"variables.s3 = {variable}")
    events = adc.detect("plant.csv", "site.toml").events
    assert ["range", frame.index[100]] in events[["source", "start"]].to_numpy().tolist()


def test_stream_matches_detect_on_a_cumulative_counter_and_a_missing_value_code():
    frame = make_plant("1min").assign(meter=np.random.default_rng(0).uniform(1, 2, 1500).cumsum())
    frame.iloc[700, 2] = -9999
    frame.to_csv("plant.csv")
    result = adc.detect("plant.csv")
    streamed = result.monitor.stream(frame[:500]).push(frame[500:])
    assert result.scores["alarm"].mean() < 0.1
    assert np.allclose(streamed["score"], result.scores["score"][500:])


def test_site_file_times_are_in_the_time_zone_of_the_files():
    make_plant().to_csv("plant.csv")
    Path("site.toml").write_text(
        'time_zone = "America/New_York"\nrecords.main = { files = ["plant.csv"], train = 2024-01-26 }\n'
        "variables.s0.frozen = [{ from = 2024-02-01, to = 2024-02-01 }]"
    )
    result = adc.detect(site="site.toml")
    readings = result.examined.readings
    missing_times = readings.index[readings["s0"].isna()]
    assert result.training.sum() == len(adc.load_dataset("site.toml").cases[0].train) == 600
    assert str(missing_times[0]) == "2024-02-01 00:00:00-05:00"
    assert len(missing_times) == 24


def test_saved_model_reproduces_the_scores_of_the_first_run(capsys):
    frame = make_plant()
    frame.to_csv("plant.csv")
    frame[900:].iloc[:, ::-1].assign(extra=1.5).to_csv("new.csv", sep=";", decimal=",")
    assert run_command("detect", "plant.csv") == 0
    assert run_command("detect", "new.csv", "--model", "anomalies/monitor.adc", "--out", "new") == 0
    history_rows = adc.load_monitor("anomalies/monitor.adc").detector_.history_
    actual = read_scores("new")["score"][history_rows:]
    expected = read_scores()["score"][900 + history_rows :]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert "'extra'" in capsys.readouterr().out
    for option in (["--budget", "1/week"], ["--method", "spc"], ["--exclude", "s0"]):
        assert run_command("detect", "new.csv", "--model", "anomalies/monitor.adc", *option) == 1
        assert f"cannot be combined with {option[0][2:]}" in capsys.readouterr().err


def test_draft_runs_unedited_and_with_its_preset_rules_enabled():
    frame = make_plant().set_axis(['Nave "temp" (°C)', "Nave RH", "rain [mm]", "crack_1"], axis=1).assign(label=0)
    Path("exports").mkdir()
    frame.to_csv("exports/may.csv")
    site_path = Path("config/site.toml")
    assert run_command("init", "exports", "--out", site_path, "--notebook") == 0
    assert Path("config/your_data.ipynb").is_file()
    draft = site_path.read_text(encoding="utf-8")
    assert run_command("init", "exports", "--out", site_path) == 1
    assert site_path.read_text(encoding="utf-8") == draft

    assert run_command("detect", "--site", site_path) == 0
    assert run_command("detect", "exports", "--out", "without_site") == 0
    assert read_scores()["rules"].isna().all()
    assert read_scores()["score"].equals(read_scores("without_site")["score"])
    assert len(adc.load_dataset(site_path).cases[0].train) == 500

    site_path.write_text(re.sub(r'(?m)^# (".*})$', r"\1", draft), encoding="utf-8")
    assert len(read_site(site_path).rules) > 10
    assert re.search(r"Crack offset.*give its sensors a unit", draft)
    assert run_command("detect", "--site", site_path) == 0
    assert read_events()["rules"].str.contains("Thermal shock").any()
    assert read_scores().query("period == 'training'")["source"].isin(["rules", np.nan]).all()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "empty"),
        ("time,flow\n", [], "no readings"),
        (np.random.default_rng(0).bytes(9000), [], "not a text table"),
        (make_plant().astype(str).radd("x").to_csv(), [], "no column holds readings"),
        (make_plant()[:20].to_csv(), [], "only 20 rows"),
        (None, ["--train", "10"], "needs 20 rows"),
        (None, ["--train", "2031-01-01"], "no test period"),
        (None, ["--train", "01/02/2024"], "such as 2024-06-01"),
        (None, ["--budget", "often"], "such as 1/week"),
        (None, ["--budget", "1/fortnite"], "not a duration"),
        (None, ["--budget", "5/day"], "maximum rate is one per 32.5 rows"),
        (None, ["--method", "magic"], "no detector 'magic'"),
        (None, ["--label", "s1"], "must be 0"),
        (None, ["--label", "truth"], "no column 'truth'"),
        (None, ["--step", "fast"], "not a duration"),
        (None, ["--step", "1 ms"], "at most 200,000,000 cells"),
        (None, ["--site", "missing.toml"], "missing.toml"),
        (None, ["--persistence", "0"], "persistence"),
        (None, ["--persistence", "many"], "--persistence"),
        (None, ["--model", "plant.csv"], "damaged"),
        (None, ["--model", "missing.adc"], "no file"),
        (None, ["--date-order", "american"], "date_order"),
        (None, ["missing.csv"], "no file or directory"),
        (None, ["--out", "plant.csv"], "overlaps the input"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_prints_one_line_and_keeps_earlier_results(capsys, content, options, message):
    make_plant().to_csv("plant.csv")
    earlier_scores = b"time,period,score,threshold,alarm,confidence,source,rules,contributors,masked\n"
    Path("anomalies").mkdir()
    Path("anomalies/scores.csv").write_bytes(earlier_scores)
    if content is not None:
        Path("plant.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    assert run_command("detect", "plant.csv", *options) == 1
    assert read_directory() == {"scores.csv": earlier_scores}
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("failing_name", ["scores", "events", "report", "monitor"])
def test_full_disk_keeps_all_earlier_results(monkeypatch, capsys, failing_name):
    make_plant().to_csv("plant.csv")
    assert run_command("detect", "plant.csv") == 0
    expected = read_directory()
    write_bytes = Path.write_bytes

    def write_until_disk_is_full(path, content):
        if failing_name not in path.name:
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    assert run_command("detect", "plant.csv", "--method", "spc") == 1
    assert read_directory() == expected
    assert "No space left" in capsys.readouterr().err


def test_notes_report_a_truncated_line_and_outlying_timestamps(capsys):
    bad_lines = "1970-01-01 00:00:00,1,2,3,4\n2099-01-01 00:00:00,1,2,3,4\n2024-01-01 00:2"
    Path("plant.csv").write_text(make_plant("1s").to_csv() + bad_lines)
    assert run_command("detect", "plant.csv") == 0
    assert len(read_scores()) == 1500
    assert re.search("truncated.*1970.*2099", capsys.readouterr().out, re.DOTALL)


def test_csv_files_escape_names_that_look_like_formulas():
    make_plant().set_axis(MARKUP_NAMES, axis=1).to_csv("plant.csv")
    assert run_command("detect", "plant.csv") == 0
    for name in ("scores.csv", "events.csv"):
        cells = [cell for row in csv.reader(Path("anomalies", name).read_text().splitlines()) for cell in row]
        assert any(cell.startswith("'=SUM(A1)") for cell in cells)
        assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [("ks003/station_data.csv", "wind_speed_Avg: .*-7999"), ("heathack/venue_45.csv", r"temperature: .*\(120\)")],
)
def test_summary_names_the_known_faults_of_real_files(path, pattern):
    load_real_dataset(path.partition("/")[0])
    result = adc.detect(Path(os.environ["AD_COMPANION_DATA"], path))
    assert re.search(pattern, "\n".join(result.summary))


def write_outage_csv():
    """Write hourly readings with an outage of 4 days, and a fault of 50 sigma 5 hours after it."""
    frame = make_sensor_readings(1500, step="1h")
    frame.iloc[1001, 0] += 50 * frame["s0"].std()
    frame.drop(frame.index[900:996]).to_csv("plant.csv")
    return frame.index


def test_fault_soon_after_an_outage_raises_an_alarm():
    times = write_outage_csv()
    result = adc.detect("plant.csv")
    assert result.scores["alarm"][times[1001]]
    assert result.scores["score"][times[996] :].notna().all()
    assert not any("Masked" in note for note in result.notes)


def test_notes_list_the_rows_that_recovery_masks():
    write_outage_csv()
    Path("site.toml").write_text("time_zone = 'Asia/Tokyo'\npreprocessing.recovery = '1 d'")
    result = adc.detect("plant.csv", "site.toml", "spc")
    (note,) = [note for note in result.notes if "recovery" in note]
    assert "'s0'" in note
    assert "from 2024-02-11 12:00 to 2024-02-12 11:00 (24 rows)" in note
    assert list(np.flatnonzero(result.scores["masked"] != "")) == list(range(996, 1020))


@pytest.mark.parametrize("time_zone", ["", "time_zone = 'Pacific/Auckland'"])
@pytest.mark.parametrize(
    "keys",
    ["", ", high = 999", ", corrections = [{ scale = 2 }]", ", moved = [2024-01-11]", ", columns = ['old', 's0']"],
)
def test_frozen_period_has_no_events_and_the_next_reading_is_screened(time_zone, keys):
    frame = make_sensor_readings(1500, step="1h")[["s0"]]
    frame.loc["2024-02-01 00:00", "s0"] = 1e5
    frame.loc["2024-02-01 05:00", "s0"] = -9999
    frame.loc["2024-02-02":"2024-02-03", "s0"] = frame["s0"].median()
    frame.loc["2024-02-04 23:00":"2024-02-05 00:00", "s0"] = 1e5
    frame.assign(old=frame["s0"][:"2024-01-05"]).to_csv("plant.csv")
    frozen = "frozen = [{ from = 2024-02-01, to = 2024-02-04 }]"
    Path("site.toml").write_text(f"{time_zone}\nvariables.s0 = {{ {frozen}{keys} }}")
    training_result = adc.detect("plant.csv", "site.toml", "spc")
    training_result.monitor.save("monitor.adc")
    for result in (training_result, adc.detect("plant.csv", model="monitor.adc")):
        events = result.events[result.events["source"] != "model"]
        actual = [(event.source, f"{event.start:%m-%d %H}", event.alarms) for event in events.itertuples()]
        assert actual == [("range", "02-05 00", 1)]


def test_frozen_readings_do_not_hide_a_missing_value_code():
    frame = make_sensor_readings(600, step="1h")
    frame.iloc[:96, 0] = np.linspace(-12_000, 0, 96)
    frame.iloc[300, 0] = -9999
    variables = {"s0": Variable(frozen=[{"to": "2024-01-04"}])}
    issues = screen(frame, with_codes(frame, variables))
    assert [(issue.check, len(issue.readings)) for issue in issues] == [("code", 1)]


def test_fallback_column_is_reported_only_where_no_earlier_column_has_a_valid_reading():
    frame = make_sensor_readings(600, step="1h")[["s0"]]
    frame["backup"] = frame["s0"]
    frame.iloc[[100, 200, 300], 1] = 1e5
    frame.iloc[[200, 300], 0] = [np.nan, 1e5]
    issues = screen(frame, {"flow": Variable(columns=["s0", "backup"])})
    actual = {issue.readings.name: list(frame.index.get_indexer(issue.readings.index)) for issue in issues}
    assert actual == {"s0": [300], "backup": [200, 300]}


def test_init_writes_an_absolute_path_for_data_on_another_drive(monkeypatch):
    make_plant().to_csv("plant.csv")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda path, start: ntpath.relpath(f"D:{path}", f"C:{start}"))
        assert run_command("init", "plant.csv", "--out", "config/site.toml") == 0
    assert read_site("config/site.toml").records["main"].files == [Path("plant.csv").resolve().as_posix()]
    assert run_command("detect", "--site", "config/site.toml", "--method", "spc") == 0


def test_init_keeps_a_file_that_is_created_while_it_reads(monkeypatch):
    def create_site_file(*arguments):
        Path("site.toml").write_text("title = 'mine'")
        return "", []

    monkeypatch.setattr("ad_companion.app.drafting.draft_site_file", create_site_file)
    assert run_command("init", "plant.csv") == 1
    assert read_directory(".") == {"site.toml": b"title = 'mine'"}


def test_init_does_not_write_the_notebook_over_its_draft():
    make_plant().to_csv("plant.csv")
    assert run_command("init", "plant.csv", "--notebook", "--out", "your_data.ipynb") == 1
    assert list(read_directory(".")) == ["plant.csv"]


def raise_cuda_error(*arguments):
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.\nSee the documentation.")


@pytest.mark.parametrize(
    "allocate",
    [lambda *_: np.empty(2**60, np.uint8), lambda *_: torch.empty(2**60, dtype=torch.uint8), raise_cuda_error],
    ids=["numpy", "torch CPU", "torch GPU"],
)
def test_out_of_memory_prints_one_line(monkeypatch, capsys, allocate):
    make_plant().to_csv("plant.csv")
    monkeypatch.setattr(adc.Monitor, "fit", allocate)
    assert run_command("detect", "plant.csv") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Out of memory" in line
    assert "--step" in line


def test_other_runtime_error_keeps_its_traceback(monkeypatch):
    make_plant().to_csv("plant.csv")
    monkeypatch.setattr(adc.Monitor, "fit", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        run_command("detect", "plant.csv")
