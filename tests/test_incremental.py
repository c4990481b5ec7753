"""A stream computes each row once, and gives the result of a batch."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from test_monitor_operation import assert_same_detections, push_in_chunks
from threadpoolctl import threadpool_limits

import ad_companion as adc
from ad_companion.core.arrays import compute_quantiles
from ad_companion.core.carry import Carry
from ad_companion.data.preprocessing.preprocessor import Preprocessor
from ad_companion.data.site.schema import Site
from ad_companion.detectors.auto import detector as auto_detector
from ad_companion.detectors.auto.residual_model import ResidualModel
from ad_companion.detectors.rule_checks import reduce_windows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
VALUES = st.floats(-100, 100) | st.just(np.nan)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=8), st.integers(0, 6))
def test_a_carry_prepends_the_previous_rows_even_if_the_caller_overwrites_them(sizes, lookback):
    carry = Carry()
    for start, stop in pairwise([0, *np.cumsum(sizes)]):
        batch = np.arange(start, stop)
        (extended,) = carry.extend("stage", lookback, batch)
        assert extended.tolist() == list(range(max(start - lookback, 0), stop))
        batch.fill(-1)


@given(arrays(float, st.tuples(st.integers(1, 30), st.integers(1, 3)), elements=VALUES), st.integers(1, 35))
def test_window_sums_and_maxima_match_pandas(values, window):
    rolling = pd.DataFrame(values).rolling(window, min_periods=0)
    np.testing.assert_allclose(reduce_windows(values, window, np.add, 0), rolling.sum(), atol=1e-9)
    assert np.array_equal(reduce_windows(values, window, np.maximum, -np.inf), rolling.max().fillna(-np.inf))


@given(
    arrays(float, st.integers(1, 40), elements=st.floats(-9, 9)),
    st.floats(0, 1) | st.lists(st.floats(0, 1), min_size=1),
)
def test_quantiles_match_numpy(values, probabilities):
    np.testing.assert_allclose(compute_quantiles(values, probabilities), np.quantile(values, probabilities), atol=1e-12)


def make_irregular_record(rng, row_count=900):
    """Return a site with every form of variable, and readings with jitter, outages, resets and a stuck sensor."""
    intervals = rng.choice([600, 601, 300, 3600, 90_000], row_count, p=[0.87, 0.07, 0.04, 0.015, 0.005])
    counter = np.cumsum(rng.poisson(1, row_count)) * (rng.random(row_count) > 0.02)
    counter[500:540] = 0
    rows = np.arange(row_count)
    columns = {
        "level": rng.normal(size=row_count),
        "slow": np.where(rows % 5, np.nan, rng.normal(size=row_count)),
        "counter": counter,
        "vane": rng.uniform(0, 360, row_count),
        "set point": np.where(rng.random(row_count) < 0.05, rng.integers(-1, 3, row_count), np.nan),
        "strikes": np.where(rng.random(row_count) < 0.1, 1, np.nan),
        "stuck": np.where((rows > 300) & (rows < 600), 1.5, rng.normal(size=row_count)),
    }
    raw = pd.DataFrame(columns, pd.Timestamp("2024") + pd.to_timedelta(np.cumsum(intervals), "s"), dtype=float)
    for column, start in enumerate(rng.integers(row_count, size=len(columns))):
        raw.iloc[start : start + rng.integers(150), column] = np.nan
    variables = {name: {} for name in columns} | {
        "level": {"device": "mast", "low": -2},
        "counter": {"form": "cumulative"},
        "vane": {"circular": True},
        "set point": {"by_exception": True, "missing": [-1]},
        "strikes": {"form": "events", "device": "mast"},
    }
    preprocessing = {"step": str(rng.choice(["10 min", "30 min"])), "dead_after": "6 h"}
    if rng.random() < 0.5:
        preprocessing["recovery"] = "3 h"
    return Site(preprocessing=preprocessing, variables=variables), raw


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_any_split_gives_the_same_grid_and_masks(seed):
    rng = np.random.default_rng(seed)
    site, raw = make_irregular_record(rng)
    whole = Preprocessor(raw, site, None, []).advance(raw, [])
    completing_rows = np.unique(raw.index.searchsorted(whole.times))
    stops = [*completing_rows[:-1][rng.random(len(completing_rows) - 1) < 0.3] + 1, len(raw)]
    preprocessor = Preprocessor(raw, site, None, [])
    pieces = [preprocessor.advance(raw[start:stop], []) for start, stop in pairwise([0, *stops])]
    for name, expected, *parts in zip(whole._fields, whole, *pieces, strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), expected, err_msg=name)


@pytest.fixture(scope="module")
def faulty_plant():
    """Return a fitted monitor, and rows with a lasting offset, a frozen and a rounded sensor, and a new setting."""
    raw = make_sensor_readings(2700, columns=6, step="10min").assign(setting=3.0)
    raw["s5"] = raw["s5"][::6]
    raw.iloc[1100:1500, 0] += 6 * raw["s0"].std()
    raw.iloc[1550:1620, 1] = raw.iloc[1550, 1]
    raw.iloc[1600:, 2] = (raw.iloc[1600:, 2] / 20).round() * 20
    raw.iloc[1900:1930] = np.nan
    raw.iloc[2300:, -1] = 4.0
    return adc.Monitor(Site()).fit(raw[:1000]), raw


def test_auto_gives_the_batch_result_in_pushes_of_a_few_rows(faulty_plant):
    monitor, raw = faulty_plant
    batch = monitor.detect(raw[1000:], raw[:1000])
    streamed = push_in_chunks(monitor.stream(raw[:1000]), raw[1000:], [1, 1, 2, 7, 19])
    assert_same_detections(streamed, batch)
    assert streamed["contributors"].equals(batch["contributors"]) and 0.2 < batch["alarm"].mean() < 0.9


def test_a_push_preprocesses_and_predicts_only_its_own_rows(faulty_plant, monkeypatch):
    monitor, raw = faulty_plant
    stream = monitor.stream(raw[:2600])
    row_counts = []
    for owner, name in (Preprocessor, "advance"), (ResidualModel, "compute_residuals"):

        def count_rows(self, rows, *arguments, method=getattr(owner, name)):  # noqa: B008
            row_counts.append(len(rows))
            return method(self, rows, *arguments)

        monkeypatch.setattr(owner, name, count_rows)
    stream.push(raw[2600:2603])
    assert row_counts == [3, 3]


def test_a_copied_or_interrupted_stream_continues_from_its_buffer(faulty_plant, monkeypatch):
    monitor, raw = faulty_plant
    expected = monitor.detect(raw[1000:1200], raw[:1000])[110:]
    stream = monitor.stream(raw[:1000])
    push_in_chunks(stream, raw[1000:1110], [50])
    assert_same_detections(pickle.loads(pickle.dumps(stream)).push(raw[1110:1200]), expected)
    with monkeypatch.context() as patch:
        patch.setattr(auto_detector, "compute_expectation", None)
        with pytest.raises(TypeError):
            stream.push(raw[1110:1200])
    assert_same_detections(stream.push(raw[1110:1200]), expected)


def test_a_stream_continues_after_a_push_that_is_longer_than_a_chunk(faulty_plant, monkeypatch):
    monitor, raw = faulty_plant
    expected = monitor.detect(raw)
    monkeypatch.setattr(auto_detector, "CHUNK_CELL_COUNT", 1)
    assert_same_detections(push_in_chunks(monitor.stream(), raw, [100, 2500, 1]), expected)


def test_a_stream_keeps_its_own_copy_of_an_array_that_the_caller_reuses(faulty_plant, tmp_path):
    monitor, raw = faulty_plant
    stream = monitor.stream(raw[:1000])
    values = np.empty((1, raw.shape[1]))
    for index in range(1000, 1005):
        values[0] = raw.iloc[index]
        stream.push(pd.DataFrame(values, raw.index[[index]], raw.columns, copy=False))
    stream.save(tmp_path / "stream.adc")
    assert np.array_equal(adc.load_stream(tmp_path / "stream.adc").checkpoint.buffer[-5:], raw[1000:1005], True)


def test_auto_does_not_depend_on_the_number_of_threads(monkeypatch):
    readings = make_sensor_readings(6000)
    monkeypatch.setattr(auto_detector, "CHUNK_CELL_COUNT", 1)
    scores = []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count):
            scores.append(adc.make_detector("auto").fit(readings[:1500]).score(readings[1500:]))
    np.testing.assert_allclose(*scores, rtol=1e-9)


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA])
def test_a_row_of_mixed_types_is_read_as_numbers_and_text_is_refused(faulty_plant, missing_value):
    monitor, raw = faulty_plant
    expected = monitor.detect(raw[1000:1001], raw[:1000])
    row = pd.Series(
        raw.iloc[1000].to_dict() | {"s5": missing_value, "setting": 3, "shift": "night"}, name=raw.index[1000]
    )
    stream = monitor.stream(raw[:1000])
    with pytest.raises(ValueError, match="'s0' holds 'offline'"):
        stream.push(row.mask(row.index == "s0", "offline"))
    assert_same_detections(stream.push(row), expected)
