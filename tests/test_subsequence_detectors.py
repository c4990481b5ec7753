"""k-means on windows and the matrix profile, against other implementations."""

import numpy as np
import pytest
from conftest import make_sensor_readings
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.distance import cdist

import ad_companion as adc
from ad_companion.detectors.baselines.matrix_profile import compute_matrix_profile

READINGS = make_sensor_readings(700, columns=3)
TRAIN = READINGS[:500]
TEST = READINGS[500:]
Z_SCORES = ((READINGS - TRAIN.mean()) / TRAIN.std()).to_numpy()


def test_one_cluster_scores_the_distance_from_the_mean_training_window():
    windows = sliding_window_view(Z_SCORES, 8, axis=0).reshape(-1, 24)
    expected = np.linalg.norm(windows[-200:] - windows[:393].mean(axis=0), axis=1)  # 400 rows are not held out
    detector = adc.make_detector("kmeans", window=8, cluster_count=1).fit(TRAIN)
    np.testing.assert_allclose(detector.score(TEST, history=TRAIN), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        (True, [1.5173054, 1.5651207, 2.1595806, 2.9117427, 2.5072104]),
        (False, [5.2896473, 5.4437665, 6.8590611, 6.9612416, 6.9439706]),
    ],
)
def test_matrix_profile_matches_stumpy(normalize, expected):
    """The values are from `stump(queries, 12, references, ignore_trivial=False, normalize=...)` of STUMPY 1.14."""
    values = np.random.default_rng(0).normal(size=316).cumsum()
    profile = compute_matrix_profile(
        sliding_window_view(values[300:], 12), sliding_window_view(values[:300], 12), normalize
    )
    np.testing.assert_allclose(np.abs(profile), expected, atol=1e-6)


def test_matrix_profile_score_is_the_largest_brute_force_distance():
    windows = sliding_window_view(Z_SCORES, 8, axis=0)
    profiles = [cdist(windows[-200:, column], windows[:393, column]).min(axis=1) for column in range(3)]
    detector = adc.make_detector("matrix_profile", window=8).fit(TRAIN)
    np.testing.assert_allclose(detector.score(TEST, history=TRAIN), np.max(profiles, axis=0))


def test_normalized_matrix_profile_ignores_level_and_amplitude():
    detector = adc.make_detector("matrix_profile", normalize=True).fit(TRAIN)
    np.testing.assert_allclose(detector.score(3 * TEST + 100), detector.score(TEST))


@pytest.mark.parametrize("validation", [0, 0.2])
def test_matrix_profile_threshold_is_not_set_on_self_matches(validation):
    detector = adc.make_detector("matrix_profile", validation=validation, max_reference_count=150).fit(TRAIN)
    assert len(detector.reference_starts_) == 150
    assert detector.detect(TEST)["alarm"].mean() < 0.1
