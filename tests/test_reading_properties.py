"""A known frame is read back under any combination of traits, and a damaged export gives no traceback."""

import itertools
import time

import numpy as np
import pytest
from export_traits import draw_traits, write_export

import ad_companion as adc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FUZZ_SECONDS = 180
MAX_SECONDS_PER_FILE = 20
TOKENS = [
    b'"',
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b"\0",
    b" ",
    b"#",
    b"-",
    b":",
    b"/",
    b".",
    b"\xff",
    b"(",
    b"1e999",
    b"9" * 30,
]


def check_round_trip(seed, path):
    traits = draw_traits(seed)
    content, expected = write_export(traits)
    path.write_bytes(content)
    actual = adc.read_sensors(path)
    assert list(actual) == list(expected), traits
    assert list(actual.index.tz_localize(None)) == list(expected.index), traits
    if traits["number"] == "prefixed unit":  # either unit is right
        actual["Power"] *= round(expected["Power"].abs().sum() / actual["Power"].abs().sum())
    np.testing.assert_allclose(actual, expected, rtol=1e-9, err_msg=str(traits))


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(150, 1500, 150))]
)
def test_a_known_frame_is_read_back_under_random_traits(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 150):
        check_round_trip(seed, tmp_path / "export.csv")


def damage(content, rng):
    """Return `content` after a few random insertions, deletions, repetitions and truncations, mostly near its start."""
    for _ in range(rng.integers(1, 6)):
        start = int(len(content) * rng.random() ** 4)
        stop = start + int(rng.choice([1, 3, 20, 300]))
        token = TOKENS[rng.integers(len(TOKENS))]
        content = [
            content[:start] + token * int(rng.choice([1, 1, 3, 5000])) + content[start:],
            content[:start] + content[stop:],
            content[:start] + content[start:stop] * int(rng.choice([2, 200])) + content[stop:],
            content[:start] + rng.bytes(stop - start) + content[stop:],
            content.replace(content[start : start + 1] or b" ", token),
            content[:stop],
        ][rng.integers(6)]
    return content


def check_damaged_export(seed, path):
    content, _ = write_export(draw_traits(seed) | {"row count": 150})
    path.write_bytes(damage(content, np.random.default_rng(seed)))
    try:
        frame = adc.read_sensors(path)
    except ValueError as error:
        assert str(error).startswith((str(path), path.name, "There", "The ")), f"seed {seed}: {error!r}"
    else:
        assert frame.index.is_monotonic_increasing and frame.index.is_unique and (frame.dtypes == "float64").all(), seed


def test_a_damaged_export_is_read_or_refused(tmp_path):
    for seed in range(150):
        check_damaged_export(seed, tmp_path / "export.csv")


@pytest.mark.slow
def test_minutes_of_fuzzing_find_no_traceback_and_no_hang(tmp_path):
    deadline = time.monotonic() + FUZZ_SECONDS
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(150)):
        start = time.process_time()
        check_damaged_export(seed, tmp_path / "export.csv")
        assert time.process_time() - start < MAX_SECONDS_PER_FILE, seed
