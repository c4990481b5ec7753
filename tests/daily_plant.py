"""A plant with every kind of event, and comparisons of results, for the tests of daily operation."""

import numpy as np
import pandas as pd
from conftest import make_sensor_readings

TRAINING_ROWS = 800


def make_eventful_plant(seed=0):
    """Return 3,000 hourly rows. After the training rows come faults of every source, and an outage."""
    frame = make_sensor_readings(3000, columns=6, seed=seed, step="1h").round(3)
    stds = frame.std()
    frame.iloc[300:304, 1] = -9999
    frame.iloc[1000, 0] += 25 * stds["s0"]
    frame.iloc[1100:1130, 1] -= 5 * stds["s1"]
    frame.iloc[1300:1390, 2] = frame.iloc[1300, 2]
    frame.iloc[1500:1560, 3:6] = np.nan
    frame.iloc[1650:1655, 0:2] = -9999
    frame.iloc[1750:1780, 4] += 40 * stds["s4"]
    frame.iloc[2300:, 5] += 4 * stds["s5"]
    frame.iloc[2700:2720, 1] += 6 * stds["s1"]
    return frame.drop(frame.index[2000:2100]).rename_axis("time")


def assert_same_events(actual, expected):
    """Assert that two event tables are equal, but for their ids, their order and their annotations."""
    actual, expected = (
        events.drop(columns="annotation", errors="ignore").sort_values(
            ["start", "source", "variable 1"], ignore_index=True
        )
        for events in (actual, expected)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


def assert_same_scores(actual, expected):
    """Assert that two results have the same scores, thresholds, alarms and expected values."""
    for name in "scores", "expected":
        pd.testing.assert_frame_equal(
            getattr(actual, name),
            getattr(expected, name),
            check_freq=False,
            check_dtype=False,
            check_index_type=False,
            rtol=1e-4,
        )
