"""Saved monitors, saved streams and reruns continue where the earlier run stopped."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from daily_plant import TRAINING_ROWS, make_eventful_plant

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.site.schema import Site

PLANT = make_eventful_plant()
COLUMNS = ["score", "threshold", "alarm"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def single_run():
    return adc.detect(PLANT, train=TRAINING_ROWS)


def run_detect(rows, *options):
    rows.to_csv("plant.csv")
    assert main(["detect", "plant.csv", *options]) == 0
    return pd.read_csv("anomalies/scores.csv", index_col=0, parse_dates=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(
        actual[COLUMNS].astype(float), expected[COLUMNS].loc[actual.index].astype(float), rtol=1e-4
    )


@pytest.mark.parametrize("first_directory", ["anomalies", "first"])
def test_a_model_on_each_new_file_gives_the_scores_of_one_run(single_run, first_directory):
    adc.detect(PLANT[:2100], train=TRAINING_ROWS).write(first_directory)
    for start, stop in (2100, 2300), (2300, 2324), (2300, 2324), (2324, 2400):
        scores = run_detect(PLANT[start:stop], "--model", f"{first_directory}/monitor.adc")
        assert scores.index.equals(PLANT.index[start:stop])
        assert_close(scores, single_run.scores)
    events = pd.read_csv("anomalies/events.csv", parse_dates=["start"])
    assert events["start"].tolist() == [single_run.events.query("open")["start"].item()]


def test_a_saved_monitor_continues_in_detect_and_in_a_stream(single_run):
    adc.detect(PLANT[:2300], train=TRAINING_ROWS).monitor.save("monitor.adc")
    monitor = adc.load_monitor("monitor.adc")
    assert_close(monitor.detect(PLANT[2300:2400]), single_run.scores)
    assert_close(monitor.detect(PLANT[2400:2500], history=PLANT[2250:2400]), single_run.scores)
    assert_close(monitor.stream().push(PLANT[2300:2400]), single_run.scores)
    assert not monitor.stream(PLANT[2250:2400]).push(PLANT[2400:2500])["notify"].any()


def test_a_model_on_rows_of_years_later_scores_only_those():
    adc.detect(PLANT[:900], train=TRAINING_ROWS).write("first")
    later = PLANT[:200].shift(freq="36500D")
    assert adc.detect(later, model="first/monitor.adc").scores.index.equals(later.index)


@pytest.mark.parametrize(
    "threshold", ["rolling", "conformal", "sigma", adc.Budget(1, "week"), adc.FalseAlarmRate(0.01)], ids=str
)
def test_a_restarted_stream_equals_an_unbroken_one(threshold):
    frame = PLANT.tz_localize("Asia/Tokyo")
    monitor = adc.Monitor(Site(), adc.make_detector("spc", threshold=threshold)).fit(frame[:TRAINING_ROWS])
    unbroken = monitor.stream(persistence=3, cooldown=5)
    unbroken.save("stream.adc")
    for start, stop in (900, 1101), (1101, 1102), (1102, 1400):
        restarted = adc.load_stream("stream.adc")
        pd.testing.assert_frame_equal(restarted.push(frame[start:stop]), unbroken.push(frame[start:stop]))
        restarted.save("stream.adc")
    with pytest.raises(ValueError, match="must come after"):
        adc.load_stream("stream.adc").push(frame[1399:1500])


def test_a_rerun_on_a_growing_file_keeps_its_training_period_and_says_so(capsys):
    def count_training_rows(rows, *options):
        return run_detect(rows, "--method", "spc", *options)["period"].eq("training").sum()

    assert count_training_rows(PLANT[:900]) == 300
    assert "earlier run" not in capsys.readouterr().out
    assert count_training_rows(PLANT[:1800]) == count_training_rows(PLANT) == 300
    assert "earlier run was kept: 2024-01-01 00:00 to 2024-01-13 11:00" in capsys.readouterr().out
    assert count_training_rows(PLANT, "--train", "500") == 500
    assert count_training_rows(PLANT[1000:1900]) == 300
    assert "do not cover the training period" in capsys.readouterr().out
    assert Path("anomalies/monitor.adc").is_file()


def test_a_model_converts_kilowatts_to_the_watts_that_it_was_trained_on():
    adc.detect(PLANT[:900].assign(s3=PLANT["s3"].astype(str) + " W"), method="spc").write("first")
    result = adc.detect(
        PLANT[900:950].assign(s3=(PLANT["s3"] / 1000).map("{:.6f} kW".format)), model="first/monitor.adc"
    )
    np.testing.assert_allclose(result.raw["s3"], PLANT["s3"][900:950])
