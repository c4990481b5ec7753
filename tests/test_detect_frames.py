"""`adc.detect` from Python: frames, excluded columns, training intervals and expected values."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

import ad_companion as adc


def make_pump():
    """Return 1,500 hours in which the pressure is half the flow, but for 10 rows that read 3 bar high."""
    rng = np.random.default_rng(0)
    flow = rng.normal(10, 1, 1500)
    frame = pd.DataFrame(
        {"flow": flow, "power": 3 * flow, "pressure": flow / 2}, pd.date_range("2024", periods=1500, freq="h")
    )
    frame += rng.normal(0, 0.15, frame.shape)
    frame.iloc[1200:1210, 2] += 3
    return frame.round(3).rename_axis("time")


PUMP = make_pump()


@pytest.mark.parametrize(
    "frame",
    [
        PUMP,
        PUMP.rename_axis(None)[::-1],
        PUMP.reset_index(),
        PUMP.reset_index().astype({"time": str}),
        PUMP.convert_dtypes(),
        PUMP.assign(operator="day shift"),
        PUMP.stack().rename_axis(["time", "tag"]).reset_index(name="value"),
    ],
    ids=["index", "reversed", "time column", "text times", "nullable", "text column", "long"],
)
def test_a_frame_gives_the_result_of_its_file_and_is_not_modified(frame, tmp_path):
    PUMP.to_csv(tmp_path / "pump.csv")
    expected = adc.detect(tmp_path / "pump.csv", method="pca")
    original = frame.copy()
    result = adc.detect(frame, method="pca")
    pd.testing.assert_frame_equal(result.events, expected.events)
    pd.testing.assert_frame_equal(frame, original)


def test_a_series_and_a_frame_without_times_are_scored():
    assert list(adc.detect(PUMP["pressure"], method="spc").expected) == ["pressure"]
    assert adc.detect(PUMP.reset_index(drop=True), method="pca").scores["alarm"].iloc[1200:1210].all()


@pytest.mark.parametrize("method", ["auto", "pca"])
def test_expected_values_follow_the_true_relation_through_a_fault(method, tmp_path):
    site = tmp_path / "site.toml"
    site.write_text("variables = { flow = {}, power = {}, pressure = { unit = 'bar' } }")
    result = adc.detect(PUMP, site, method)
    errors = result.expected["pressure"] - PUMP["flow"] / 2
    assert result.expected.shape == PUMP.shape and errors.abs().mean() < 0.1 and errors[1200:1210].abs().max() < 0.4
    event = result.events.loc[result.events["peak score"].idxmax()]
    assert event[["variable 1", "direction 1", "unit 1", "open"]].tolist() == ["pressure", "high", "bar", False]
    assert event["observed 1"] in PUMP["pressure"][1200:1210].to_numpy()
    assert event["observed 1"] - event["expected 1"] == pytest.approx(3, abs=0.5)
    assert adc.detect(PUMP[:1205], method=method, train=500).events["open"].iloc[-1]


def test_an_event_of_a_rule_has_its_most_extreme_reading(tmp_path):
    site = tmp_path / "site.toml"
    site.write_text(
        "variables = { flow = {}, power = {} }\nrules.high = { sensor = 'flow', check = 'level', above = 12 }"
    )
    events = adc.detect(PUMP, site).events.query("source == 'rules'")
    maxima = [PUMP["flow"][event.start : event.end].max() for event in events.itertuples()]
    assert len(events) > 5 and events["observed 1"].tolist() == maxima


@pytest.mark.parametrize(
    "train", [("2024-02-21", "2024-03-01"), [date(2024, 2, 21), pd.Timestamp("2024-03-01")], "2024-02-21..2024-03-01"]
)
def test_a_training_interval_is_in_the_zone_of_the_frame_and_earlier_rows_are_scored(train):
    frame = PUMP.tz_localize("Asia/Tokyo")
    result = adc.detect(frame, method="pca", train=train)
    assert result.scores.index[result.training].equals(frame["2024-02-21":"2024-02-29"].index)
    assert result.scores["alarm"].iloc[1200:1210].all()
    altered = frame.mul(np.where(result.training, 1, 2), axis=0)
    assert (
        adc.detect(altered, method="pca", train=train).monitor.compute_fit_digest()
        == result.monitor.compute_fit_digest()
    )


def test_an_excluded_column_has_no_effect():
    result = adc.detect(PUMP.assign(firmware=np.arange(1500) // 1000), method="pca", exclude=["firmware"])
    pd.testing.assert_frame_equal(result.scores, adc.detect(PUMP, method="pca").scores)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (PUMP, {"exclude": "presure"}, "Did you mean 'pressure'"),
        (PUMP, {"exclude": list(PUMP)}, "no column to monitor"),
        (PUMP, {"train": (0.1, 0.5)}, "two dates"),
        (PUMP, {"train": ("2024-02-01", "2024-01-15")}, "no training period"),
        (PUMP, {"since": "2024-02-01"}, "needs state"),
        (PUMP, {"scheduler": "tcp://127.0.0.1:8786"}, "needs group_by"),
        (PUMP[:0], {}, "empty"),
        ([PUMP, PUMP], {}, "paths or one DataFrame"),
        (PUMP.to_numpy(), {}, "paths or one DataFrame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_name_their_cause(files, options, message):
    with pytest.raises(ValueError, match=message):
        adc.detect(files, **options)
