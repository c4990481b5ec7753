"""The sign, the seed and the causality of models from other libraries."""

from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from pyod.models.copod import COPOD
from pyod.models.ecod import ECOD
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from pyod.models.ocsvm import OCSVM
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import SGDOneClassSVM
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler
from sklearn.svm import OneClassSVM

from ad_companion.detectors.adapter import Borrowed

READINGS = make_sensor_readings(600)
TRAIN = READINGS[:400]
LABELS = np.arange(200) >= 180
TEST = READINGS[400:] + np.outer(LABELS, 8 * TRAIN.std())


@pytest.mark.parametrize(
    "model",
    [
        IsolationForest(n_estimators=20),
        OneClassSVM(),
        EllipticEnvelope(),
        LocalOutlierFactor(novelty=True),
        make_pipeline(Nystroem(), SGDOneClassSVM()),
        make_pipeline(RobustScaler(), make_pipeline(OneClassSVM())),
        GridSearchCV(
            OneClassSVM(), {"nu": [0.1]}, scoring=lambda model, points: model.score_samples(points).mean(), cv=2
        ),
        "sklearn.svm.OneClassSVM",
        IForest(n_estimators=20),
        OCSVM(),
        make_pipeline(RobustScaler(), KNN()),
        "pyod.models.lof.LOF",
    ],
    ids=lambda model: model if isinstance(model, str) else type(model).__name__,
)
def test_outliers_score_higher(model):
    assert roc_auc_score(LABELS, Borrowed(model).fit(TRAIN).score(TEST)) > 0.95


@pytest.mark.parametrize(("path", "sign"), [("sklearn.linear_model.SGDOneClassSVM", -1), ("pyod.models.gmm.GMM", 1)])
def test_score_is_the_signed_decision_function(path, sign):
    mean = TRAIN[:320].mean()
    std = TRAIN[:320].std()
    model = resolve_name(path)(random_state=0).fit(((TRAIN[:320] - mean) / std).to_numpy())
    expected = sign * model.decision_function(((TEST - mean) / std).to_numpy())
    np.testing.assert_allclose(Borrowed(path).fit(TRAIN).score(TEST), expected)


@pytest.mark.parametrize("forest_class", [IsolationForest, IForest])
def test_seed_reaches_nested_estimators(forest_class):
    pipeline = make_pipeline(RobustScaler(), forest_class(n_estimators=5))
    scores = Borrowed(pipeline, seed=1).fit(TRAIN).score(TEST)
    assert scores.equals(Borrowed(pipeline, seed=1).fit(TRAIN).score(TEST))
    assert not scores.equals(Borrowed(pipeline, seed=2).fit(TRAIN).score(TEST))
    assert pipeline[-1].random_state is None


def test_model_without_decision_function_raises():
    with pytest.raises(ValueError, match="novelty=True"):
        Borrowed(LocalOutlierFactor()).fit(TRAIN)


class NormModel:
    """Scores a row by its norm, and passes the scores of each call through `postprocess`."""

    def __init__(self, postprocess):
        self.postprocess = postprocess

    def fit(self, z_scores):
        return self

    def decision_function(self, z_scores):
        return np.asarray(self.postprocess(pd.Series(np.linalg.norm(z_scores, axis=1))))


NON_CAUSAL_MODELS = {
    "ECOD": ECOD(),
    "COPOD": COPOD(),
    "ECOD in a pipeline": make_pipeline(RobustScaler(), ECOD()),
    "divided by the batch maximum": NormModel(lambda scores: scores / scores.max()),
    "divided by the batch size": NormModel(lambda scores: scores / len(scores)),
    "centered window": NormModel(lambda scores: scores.rolling(3, center=True, min_periods=1).mean()),
    "centered window with NaN at the edges": NormModel(lambda scores: scores.rolling(3, center=True).mean()),
    "block means": NormModel(lambda scores: scores.groupby(scores.index // 20).transform("mean")),
}


@pytest.mark.parametrize("name", NON_CAUSAL_MODELS)
def test_non_causal_model_raises(name):
    with pytest.raises(ValueError, match="not causal"):
        Borrowed(NON_CAUSAL_MODELS[name]).fit(TRAIN)


def test_causal_windowed_and_stochastic_models_are_accepted():
    rng = np.random.default_rng(0)
    windowed = NormModel(lambda scores: scores.rolling(5).mean())
    stochastic = NormModel(lambda scores: scores + rng.normal(0, 0.1, len(scores)))
    for detector in Borrowed(windowed, window=5), Borrowed(stochastic):
        assert roc_auc_score(LABELS, detector.fit(TRAIN).score(TEST, history=TRAIN)) > 0.95


def test_wrapping_a_detector_raises():
    with pytest.raises(TypeError, match="already a Detector"):
        Borrowed("ad_companion.detectors.sads_fads.fads.FADS").fit(TRAIN)
