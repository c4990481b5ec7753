"""Preprocessing, from raw readings to the grid."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from conftest import load_real_dataset
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

import ad_companion as adc
from ad_companion.data.features.calendar import make_calendar_features
from ad_companion.data.features.scaling import Standardizer, compute_winsorized_mean_and_std
from ad_companion.data.preprocessing.pipeline import preprocess
from ad_companion.data.sim_site import simulate_site, simulate_site_files
from ad_companion.data.site.schema import Site

NAN = np.nan


def make_site(toml="", step="1 h"):
    return Site(**tomllib.loads(f"preprocessing.step = '{step}'\n{toml}"))


def make_raw(step="1h", **columns):
    frame = pd.DataFrame(columns, dtype=float)
    return frame.set_axis(pd.date_range("2025-01-01", periods=len(frame), freq=step))


def make_noise(row_count):
    return np.random.default_rng(0).normal(10, 1, row_count)


def find_true_rows(mask):
    return np.flatnonzero(mask).tolist()


@given(st.lists(st.integers(1, 40), min_size=30, max_size=80), st.sampled_from(["level", "total"]))
def test_resampling_matches_pandas(intervals_in_minutes, form):
    times = pd.to_datetime(np.cumsum(intervals_in_minutes) + 10, unit="m")
    raw = pd.DataFrame({"x": make_noise(len(times))}, times)
    prepared = preprocess(raw, make_site(f"variables.x.form = '{form}'", "10 min"))
    resampler = raw["x"].resample("10min", closed="right", label="right")
    expected = resampler.sum(min_count=1) if form == "total" else resampler.mean()
    expected = expected[: times[-1]]
    np.testing.assert_allclose(prepared.readings["x"].where(prepared.measured["x"]), expected)
    if form == "total":
        assert prepared.readings["x"].sum() == pytest.approx(expected.sum())


@given(st.integers(0, 2**16), st.integers(60, 599))
def test_preprocessing_is_causal(seed, prefix_length):
    rng = np.random.default_rng(seed)
    raw = make_raw(
        "20min",
        a=make_noise(600).round(-1),
        b=rng.poisson(1, 600),
        c=np.cumsum(rng.poisson(2, 600)) % 300,
        d=make_noise(600),
    )
    is_outage = np.repeat(rng.random((20, 4)) < 0.3, 30, axis=0)
    is_dropped = rng.random((600, 4)) < [0.1, 0.8, 0.1, 0.9]
    raw = raw.mask(is_outage | is_dropped)
    site = make_site("""
        preprocessing.dead_after = "8 h"
        preprocessing.recovery = "2 h"
        variables = { a.device = "x", b.form = "events", c.form = "cumulative", d = { form = "angle", device = "x" } }
    """)
    prefix = preprocess(raw[:prefix_length], site).readings
    assert prefix.equals(preprocess(raw, site).readings[: len(prefix)])


def test_outage_and_configured_recovery_are_dead_but_short_gap_is_alive():
    values = make_noise(400)
    values[50:121] = NAN  # 71 hours
    values[200:272] = NAN  # 72 hours
    assert find_true_rows(~preprocess(make_raw(x=values), make_site()).alive["x"]) == list(range(200, 272))
    prepared = preprocess(make_raw(x=values), make_site("preprocessing.recovery = '1 d'"))
    assert find_true_rows(~prepared.alive["x"]) == list(range(200, 296))
    assert find_true_rows(prepared.readings["x"].isna()) == [*range(50, 121), *range(200, 296)]
    assert prepared.report.set_index("action")["values"].to_dict() == {"masked": 24, "dead": 96}


def test_recovery_mask_excludes_missing_frozen_and_flatlined_readings():
    values = make_noise(400)
    values[48:144] = NAN  # recovery is rows 144 to 167
    values[150] = NAN
    values[250:] = 7
    site = make_site("""
        preprocessing.recovery = "1 d"
        variables.x.frozen = [{ from = 2025-01-07T20:00:00, to = 2025-01-08T03:00:00 }]  # rows 164 to 171
    """)
    prepared = preprocess(make_raw(x=values), site)
    assert find_true_rows(prepared.masked_by_recovery["x"]) == [*range(144, 150), *range(151, 164)]
    assert prepared.masked["x"].iloc[-1]


def test_recovery_needs_an_outage_of_the_whole_device():
    values = make_noise(300)
    values[100:200] = NAN
    site = make_site("preprocessing.recovery = '1 d'\nvariables = { t.device = 'a', rh.device = 'a' }")
    alive = preprocess(make_raw(t=values, rh=make_noise(300)), site).alive
    assert (~alive).sum().to_dict() == {"t": 100, "rh": 0}


@pytest.mark.parametrize(
    ("value", "options", "expected_dead_count"), [(7, "", 28), (0, "", 0), (7, "high = 7", 0), (7, "steady = true", 0)]
)
def test_flatline_is_dead_after_three_days(value, options, expected_dead_count):
    values = make_noise(300) - 8
    values[100:200] = value
    alive = preprocess(make_raw(x=values), make_site(f"variables.x = {{ {options} }}")).alive
    assert (~alive["x"]).sum() == expected_dead_count


def test_frozen_period_includes_its_last_day():
    site = make_site("variables.x.frozen = [{ from = 2025-01-02, to = 2025-01-03 }, { from = 2025-01-09T06:00:00 }]")
    prepared = preprocess(make_raw(x=make_noise(200)), site)
    assert find_true_rows(~prepared.alive["x"]) == [*range(24, 72), 198, 199]
    assert prepared.readings["x"].count() == 150


def test_frozen_period_with_quoted_dates_includes_its_last_day():
    site = make_site("variables.x.frozen = [{ from = '2025-01-02', to = '2025-01-03' }]")
    assert (~preprocess(make_raw(x=make_noise(200)), site).alive["x"]).sum() == 48


def test_interpolation_fills_and_marks_only_short_gaps_of_levels():
    values = np.arange(100.0)
    values[10:34] = NAN  # 24 hours
    values[50:75] = NAN  # 25 hours
    prepared = preprocess(make_raw(x=values, rain=values), make_site("variables = { x = {}, rain.form = 'total' }"))
    filled, is_interpolated = prepared.interpolated()
    assert list(filled["x"][:50]) == list(range(50))
    assert filled["x"][50:75].isna().all()
    assert is_interpolated.sum().to_dict() == {"x": 24, "rain": 0}
    assert prepared.readings["x"][10:34].isna().all()


def test_event_gauge_keeps_a_reading_after_a_month_without_events():
    rain = np.full(1000, NAN)
    rain[[10, 900]] = [1, 75]
    site = make_site("variables = { rain.form = 'events', t = {} }")
    readings = preprocess(make_raw(rain=rain, t=make_noise(1000)), site).readings
    assert readings["rain"].sum() == 76
    assert readings["rain"].notna().all()


def test_one_second_of_jitter_leaves_no_empty_cells():
    raw = make_raw("10min", x=make_noise(1000))
    raw.index += pd.to_timedelta(np.random.default_rng(0).integers(0, 2, 1000), unit="s")
    assert preprocess(raw, make_site(step="10 min")).readings["x"][10:].notna().all()


def test_step_inference_ignores_the_phase_between_loggers():
    first_logger = make_raw("10min", a=make_noise(500))
    second_logger = first_logger.add_suffix("2").shift(freq="17s")
    raw = pd.concat([first_logger, second_logger], axis=1, sort=True)
    assert preprocess(raw, Site()).step == pd.Timedelta("10min")


def test_step_inference_ignores_the_test_period(tmp_path):
    train = make_raw(a=make_noise(240))
    test = make_raw("1min", a=make_noise(2000)).shift(freq="10D")
    pd.concat([train, test]).to_csv(tmp_path / "a.csv")
    (tmp_path / "a.toml").write_text("records.a = { files = ['a.csv'], train = 2025-01-11 }\n[preprocessing]")
    assert len(adc.load_dataset(tmp_path / "a.toml").cases[0].train) == 240


def test_weekly_sensor_keeps_its_readings():
    readings = preprocess(make_raw("7D", x=range(9)), make_site()).readings
    assert list(readings["x"].dropna()) == list(range(9))


def test_daily_sensor_is_held_for_a_day():
    readings = preprocess(make_raw("1D", x=[1, 2, 3, 4]), make_site()).readings["x"]
    assert list(readings["2025-01-02":"2025-01-03"]) == [2] * 24 + [3] * 24


@pytest.mark.parametrize(
    ("counter", "expected_total"),
    [([500, 501, 0, 0, 502, 504], 4), ([500, 501, 0, 3, 4, 4], 5), ([500, 501, NAN, NAN, NAN, 541, 541], 41)],
    ids=["glitch", "reset", "short gap"],
)
def test_counter_increments_sum_to_the_true_total(counter, expected_total):
    site = make_site("variables.x.form = 'cumulative'", "10 min")
    assert preprocess(make_raw("10min", x=counter), site).readings["x"].sum() == expected_total


@pytest.mark.parametrize(
    "toml",
    ["variables.x.unit = '%'", "variables.x = {}\nrules.r = { sensor = 'x', check = 'constant', over = '4 d' }"],
    ids=["saturated", "constant rule"],
)
def test_exempt_variable_is_never_a_flatline(toml):
    values = make_noise(300)
    values[100:] = 100
    assert preprocess(make_raw(x=values), make_site(toml)).alive["x"].all()


def test_moved_sensor_is_split_and_dropped_columns_are_reported():
    sparse = np.where(np.arange(1000) < 99, make_noise(1000), NAN)
    raw = make_raw(x=make_noise(1000), sparse=sparse, unlisted=1)
    prepared = preprocess(raw, make_site("variables = { x.moved = [2025-01-11], sparse = {} }"))
    assert prepared.readings.count().to_dict() == {"x #1": 240, "x #2": 760, "sparse": 99}
    assert prepared.model_columns == ["x #1", "x #2"]
    reasons = prepared.report.query("action == 'dropped'").set_index("variable")["reason"]
    assert reasons.to_dict() == {"unlisted": "not in the site file", "sparse": "alive on 9.9% of the rows"}


def test_preprocess_ignores_order_duplicates_and_time_zone_without_modifying_its_input():
    raw = make_raw("20min", x=make_noise(100))
    unsorted = pd.concat([raw[::-1], raw[:9]]).tz_localize("UTC").tz_convert("Asia/Tokyo")
    original = unsorted.copy()
    assert preprocess(unsorted, make_site()).readings.equals(preprocess(raw, make_site()).readings)
    assert unsorted.equals(original)


@pytest.mark.parametrize(
    ("raw", "toml", "message"),
    [
        (make_raw(x=[1, 2]).reset_index(drop=True), "", "timestamp"),
        (make_raw(x=[1, 2]), "variables.y = {}", r"variables\.y: there is no column 'y'"),
        (make_raw(x=[1, 2]).assign(x=["1", "Bad"]), "", "'x' holds 'Bad'"),
        (make_raw("30000D", x=[1, 2]), "", "Check the timestamps and the step"),
    ],
)
def test_invalid_raw_readings_raise_value_error(raw, toml, message):
    with pytest.raises(ValueError, match=message):
        preprocess(raw, make_site(toml, "1 s"))


def test_simulated_files_give_the_same_grid_after_a_csv_round_trip(tmp_path):
    tables, _ = simulate_site_files(8000)
    for name, table in tables.items():
        table.to_csv(tmp_path / f"{name}.csv")
    site = adc.load_dataset("sim-site", scale=0.1).site
    readings = preprocess(adc.read_sensors(sorted(tmp_path.glob("*.csv"))), site).readings
    expected = preprocess(simulate_site(8000).readings, site).readings
    pd.testing.assert_frame_equal(readings, expected, check_index_type=False)
    assert readings["nave temperature"].diff().abs().max() < 1  # no discontinuity where the logger was replaced
    assert readings["visitors"].min() == 0
    assert "rain total" not in readings


def test_simulated_site_has_two_columns_for_each_room():
    assert simulate_site(500, rooms=3).readings.shape[1] == simulate_site(500).readings.shape[1] + 4


def test_dataset_selects_variables_on_training_rows_and_resamples_labels(tmp_path):
    is_test_row = np.arange(2000) >= 1000
    late = np.where(is_test_row, make_noise(2000), NAN)
    early = np.where(is_test_row, NAN, make_noise(2000))
    make_raw("30min", late=late, early=early, fault=np.arange(2000) == 1501).to_csv(tmp_path / "a.csv")
    (tmp_path / "a.toml").write_text(
        "label = 'fault'\nrecords.a = { files = ['a.csv'], train = 0.5 }\npreprocessing.step = '1 h'"
    )
    (case,) = adc.load_dataset(tmp_path / "a.toml").cases
    assert list(case.train) == list(case.test) == ["early"]
    assert list(case.prepared.readings) == ["late", "early"]
    assert list(case.labels.index[case.labels]) == [pd.Timestamp("2025-01-01") + pd.Timedelta("751h")]


def test_winsorized_standardizer_matches_scikit_learn_on_clipped_rows():
    readings = pd.DataFrame(np.random.default_rng(0).standard_t(2, (500, 3)))
    readings = readings.mask(readings.abs() < 0.05)
    clipped = np.clip(readings, *np.nanpercentile(readings, [1, 99], axis=0))
    expected = StandardScaler().fit(clipped).transform(readings)
    standardizer = Standardizer.fit(readings, resolution=np.zeros(3), estimator=compute_winsorized_mean_and_std)
    np.testing.assert_allclose(standardizer.transform(readings), expected)


def test_calendar_features_match_hand_computed_values():
    features = make_calendar_features(pd.DatetimeIndex(["2024-01-01 00:00", "2024-07-02 00:00", "2024-01-04 12:00"]))
    np.testing.assert_allclose(features.iloc[0], [0, 1, 0, 1, 0, 1], atol=1e-12)  # a Monday
    assert features["year cos"].iloc[1] == pytest.approx(-1)
    assert list(features[["day cos", "week cos"]].iloc[2]) == pytest.approx([-1, -1])


@pytest.mark.parametrize(
    ("name", "variable_count"), [("yuhuangge", 17), ("trh-r4", 29), ("trh-r6", 29), ("heathack", 22), ("ks003", 19)]
)
def test_open_site_loads_without_its_known_sensor_faults(name, variable_count):
    dataset = load_real_dataset(name)
    case = dataset.cases[0]
    readings = case.prepared.readings
    assert len(dataset.site.variables) == variable_count
    assert dataset.site.rules
    assert readings.min().min() > -40
    if name == "heathack":
        assert readings["venue_45_temperature"].max() < 45
        assert case.prepared.alive.mean(axis=None) == pytest.approx(0.65, abs=0.05)
    if name == "ks003":  # hourly sums keep one scale when the logger's rate changes
        counts = readings["counts_1_Tot"]
        assert counts["2022-02"].median() == pytest.approx(counts["2022-04"].median(), rel=0.15)
        assert readings["precipitation_Tot"].sum() == pytest.approx(case.raw["precipitation_Tot"].sum())
    if name == "yuhuangge":
        assert (~case.prepared.measured).mean(axis=None) >= 0.61
