"""A researcher's own detector: named, checked, cached and evaluated."""

import subprocess
import sys
import textwrap
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scikit_posthocs
from conftest import make_sensor_readings
from scipy.stats import wilcoxon
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score
from test_cluster import start_cluster
from user_classes import MedianDistance

import ad_companion as adc
from ad_companion.detectors import plugins, registry
from ad_companion.studies.execution.estimates import get_cache_directory
from ad_companion.studies.execution.jobs import Job, fit_detector
from ad_companion.studies.workbench.significance import compute_critical_difference

MODULE_TEXT = """
import numpy as np
import ad_companion as adc

LIMIT = 3

def get_limit():
    return LIMIT

class Mine(adc.Detector):
    def _fit(self, record, split):
        self.center_ = record.readings[:split].mean().to_numpy()
        self.limits_ = get_limit() * np.fmax(record.readings[:split].std().to_numpy(), self.resolution_)

    def _deviations(self, record):
        return (record.readings.to_numpy() - self.center_) / self.limits_
"""


@pytest.fixture(autouse=True)
def isolate_names(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    plugins.REGISTERED_DETECTORS.clear()
    sys.modules.pop("my_module", None)


def define_class(text=MODULE_TEXT):
    namespace = {"__name__": "__main__"}
    exec(compile(text, "<cell>", "exec"), namespace)
    return namespace["Mine"]


def make_labeled_frame(seed=0, event_count=6):
    frame = make_sensor_readings(900, seed=seed)
    labels = np.zeros(900, int)
    for start in 350 + 90 * np.arange(event_count):
        labels[start : start + 15] = 1
    frame["s1"] += 0.8 * frame["s1"].std() * labels
    return frame.assign(label=labels)


def evaluate(detectors, data, **options):
    return adc.evaluate(detectors, data, **{"seeds": 1, "profile": "smoke", "workers": 1} | options)


def test_a_registered_name_a_dotted_path_and_an_entry_point_give_the_same_detector(monkeypatch):
    Path("my_module.py").write_text(MODULE_TEXT.replace("Mine", "Named"))
    entry_points = {"published": EntryPoint("published", "my_module:Named", plugins.ENTRY_POINT_GROUP)}
    for module in plugins, registry:
        monkeypatch.setattr(module, "get_entry_points", lambda: entry_points)
    adc.register_detector("mine", "my_module.Named")
    assert adc.list_detectors()[-2:] == ["published", "mine"]
    names = ["mine", "published", "my_module.Named", "my_module:Named"]
    assert {type(adc.make_detector(name)) for name in names} == {sys.modules["my_module"].Named}
    assert type(adc.detect(make_sensor_readings(300), method="mine").monitor.detector_).__name__ == "Named"


def test_a_class_gets_the_effort_of_the_profile_and_an_instance_keeps_its_own():
    class Network(adc.Forecaster):
        def _build_network(self, variable_count):
            raise NotImplementedError

    assert adc.make_detector(Network, "smoke").epochs == adc.make_detector("gdn", "smoke").epochs
    original = Network(epochs=77)
    copy = adc.make_detector(original, "smoke", seed=3)
    assert (copy.epochs, copy.seed, original.seed) == (77, 3, 0)


@pytest.mark.parametrize(
    ("name", "detector", "message"),
    [
        ("auto", MedianDistance, "built-in"),
        ("a.b", MedianDistance, "without a dot"),
        ("mine", "pca", "not another name"),
        ("mine", "no_such_module.Mine", "No module named 'no_such_module'"),
        ("mine", "json.NoSuchClass", "NoSuchClass"),
        ("mine", dict, "not a detector"),
        ("mine", adc.Forecaster, "_build_network"),
    ],
)
def test_an_invalid_registration_is_refused(name, detector, message):
    with pytest.raises(ValueError, match=message):
        adc.register_detector(name, detector)
    assert "mine" not in adc.list_detectors()


def test_the_command_takes_a_dotted_path_and_a_saved_file_imports_nothing():
    Path("my_module.py").write_text(MODULE_TEXT.replace("Mine", "Saved") + "\nopen('imported', 'w').close()")
    frame = make_sensor_readings(600).rename_axis("time")
    frame[:400].to_csv("first.csv")
    frame[400:].to_csv("second.csv")
    code = """
        import pathlib
        from ad_companion.app.cli import main
        later = ["detect", "second.csv", "--model", "out/monitor.adc", "--out", "later"]
        assert main(later) == 1 and main(["detect", "second.csv", "--state", "state"]) == 1
        assert not pathlib.Path("imported").exists()
        assert not main([*later, "--method", "my_module.Saved"])
        assert not main(["detect", "second.csv", "--state", "state", "--method", "my_module.Saved"])
    """
    adc.detect("first.csv", method="my_module.Saved").write("out")
    adc.detect("first.csv", method="my_module.Saved", state="state")
    Path("imported").unlink()
    subprocess.run([sys.executable, "-P", "-c", textwrap.dedent(code)], check=True)
    assert len(pd.read_csv("later/scores.csv")) == 200


def test_an_aeon_model_is_delayed_until_it_is_causal():
    class WindowMean:
        """Gives each row the mean score of the windows that contain it, as aeon's detectors do."""

        __module__ = "aeon.anomaly_detection"
        window_size = 4

        def fit(self, rows, axis):
            return self

        def predict(self, rows, axis):
            window_scores = np.convolve(np.abs(rows).max(axis=1 - axis), np.ones(4), "valid")
            return np.convolve(window_scores, np.ones(4)) / np.convolve(np.ones(len(window_scores)), np.ones(4))

    readings = make_sensor_readings(400)
    detector = adc.make_detector(WindowMean).fit(readings[:300])
    z_scores = pd.DataFrame(detector.standardizer_.transform(readings))
    expected = z_scores.abs().max(axis=1).rolling(4).sum().rolling(4).mean()
    np.testing.assert_allclose(detector.score(readings), expected)


def test_the_contract_accepts_a_sound_detector():
    report = adc.check_detector(define_class(), expected_failures=["contaminated_training"])
    assert (report["result"].drop("contaminated_training") == "passed").all()


@pytest.mark.parametrize(
    ("replacement", "check"),
    [
        ("record.readings.rolling(3, 1, center=True).mean().to_numpy()", "causality"),
        ("record.readings.rolling(3, 1).mean().to_numpy()", "chunking"),
        ("record.readings.shift().to_numpy()", "spike"),
        ("record.readings.to_numpy() * np.random.default_rng().normal(1, 1e-9)", "repeatability"),
        ("record.readings.fillna(0).to_numpy()", "missing_sensor"),
    ],
)
def test_the_contract_names_each_planted_fault(replacement, check):
    with pytest.raises(AssertionError, match=f"\n  {check}: "):
        adc.check_detector(define_class(MODULE_TEXT.replace("record.readings.to_numpy()", replacement)))


def test_causality_cannot_be_an_expected_failure():
    with pytest.raises(ValueError, match="expected_failures"):
        adc.check_detector("pca", expected_failures=["causality"])


def get_key(text):
    return Job(fit_detector, define_class(text)(), make_sensor_readings(50)).key


@pytest.mark.parametrize(
    ("old", "new"),
    [("LIMIT = 3", "LIMIT = 4"), ("return LIMIT", "return -LIMIT"), (".mean()", ".median()"), ("np.fmax", "np.fmin")],
)
def test_any_change_to_the_users_code_changes_the_key(old, new):
    assert get_key(MODULE_TEXT) == get_key("\n# a comment\n" + MODULE_TEXT)
    assert len({get_key(MODULE_TEXT), get_key(MODULE_TEXT.replace(old, new))} - {None}) == 2


@pytest.mark.parametrize("statement", ["return np.load('limit.npy')", "import limits; return 3", "return SETTINGS.x"])
def test_code_with_unseen_inputs_is_not_cached(statement):
    assert get_key("SETTINGS = object()" + MODULE_TEXT.replace("return LIMIT", statement)) is None


def test_the_parameters_of_another_librarys_model_are_in_the_key():
    detectors = [adc.make_detector(IsolationForest(n_estimators=count)) for count in (5, 5, 6)]
    keys = [Job(fit_detector, detector, make_sensor_readings(50)).key for detector in detectors]
    assert None not in keys and keys[0] == keys[1] != keys[2]


def test_the_metrics_are_those_of_scikit_learn_and_no_rival_is_fitted_twice():
    frame = make_labeled_frame()
    result = evaluate({"mine": define_class(), "pca": "pca"}, frame, seeds=2)
    readings = frame.drop(columns="label")
    scores = adc.make_detector("pca").fit(readings[:300]).score(readings[300:], readings[:300])
    row = result.table.loc["pca"]
    assert row["AP"] == pytest.approx(average_precision_score(frame["label"][300:], scores))
    assert row["AP low"] < row["AP"] < row["AP high"] and (row["AP sd"], row["seeds"]) == (0, 2)

    def list_fits():
        lines = (get_cache_directory() / "times.csv").read_text().splitlines()
        return [line.split(",")[0].split()[1] for line in lines if line.startswith("fit_and_score")]

    fits = list_fits()
    evaluate({"mine": define_class(MODULE_TEXT.replace("= 3", "= 5")), "pca": "pca"}, frame, seeds=2)
    assert list_fits() == [*fits, "Mine"]


def test_the_labels_reach_no_detector_and_a_tuple_equals_a_frame():
    frame = make_labeled_frame().reset_index(drop=True)
    readings = frame.drop(columns="label")
    from_frame = evaluate("maxz", frame, train=300)
    from_tuple = evaluate("maxz", (readings[:300], readings[300:], frame["label"][300:].to_numpy()))
    assert from_frame.table.equals(from_tuple.table) and from_frame.table.loc["maxz", "AP"] < 1


def test_paired_tests_and_ranks_agree_with_other_libraries():
    result = evaluate(["auto", "maxz", "spc"], [make_labeled_frame(seed) for seed in range(6)])
    values = result.results.pivot_table("AP", "case", "method")
    p_values = sorted(wilcoxon(values[name], values["spc"]).pvalue for name in ("auto", "maxz"))
    expected = [min(2 * p_values[0], 1), min(max(2 * p_values[0], p_values[1]), 1)]
    assert sorted(result.compare("spc")["p"]) == pytest.approx(expected)
    ranks = values.rank(axis=1).mean().to_numpy()
    is_different = np.abs(ranks[:, None] - ranks) > compute_critical_difference(3, 6)
    assert is_different.any() and np.array_equal(is_different, scikit_posthocs.posthoc_nemenyi_friedman(values) < 0.05)
    assert "6 cases" in result.plot_ranks().axes[0].get_title("center")


def test_too_few_events_give_no_interval_and_no_p_value():
    result = evaluate(["pca", "maxz"], make_labeled_frame(event_count=1))
    assert result.table[["AP low", "AP high"]].isna().all(axis=None) and result.compare("pca")["p"].isna().all()


def test_a_choice_on_the_test_labels_is_marked_as_an_oracle():
    grid = {"window": [1, 4]}
    sweep = evaluate("pca", {"a_1": make_labeled_frame(), "<b>": make_labeled_frame(1)}, grid=grid)
    assert list(sweep.table.loc["a_1"].index) == ["pca (window=1)", "pca (window=4)"]
    oracle = sweep.select(oracle=True)
    assert list(oracle.table["AP"]) == list(sweep.table["AP"].groupby("dataset", sort=False).max())
    assert "(oracle: window=" in oracle.to_latex() and "oracle" in sweep.to_latex() and r"a\_1" in sweep.to_latex()
    assert "<b>" not in sweep._repr_html_() and len(sweep.plot().axes) == 2
    with pytest.raises(ValueError, match="only one"):
        sweep.select()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "attack"}, "'attack' is not among"),
        ({"train": 900}, "both training and test"),
        ({"data": make_labeled_frame().replace({"label": {0: -1}})}, "not -1"),
        ({"data": make_labeled_frame(event_count=0)}, "nothing can be ranked"),
        ({"data": []}, "data is empty"),
        ({"seeds": 0}, "seeds=0"),
        ({"grid": {"windows": [1]}}, "no parameter 'windows'"),
        ({"grid": {"window": 4}}, "list of values"),
        ({"grid": {"window": [0]}}, "window"),
        ({"detectors": [MedianDistance(), MedianDistance()]}, "same name"),
        ({"train": 5}, "raised by pca on data"),
    ],
)
def test_an_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"detectors": "pca", "data": make_labeled_frame()} | options)


@pytest.mark.slow
def test_evaluate_on_dask_sends_the_class_and_equals_a_local_run(tmp_path, monkeypatch):
    Path("my_module.py").write_text(MODULE_TEXT)
    methods, frame = {"cell": define_class(), "module": "my_module.Mine", "pca": "pca"}, make_labeled_frame()
    with start_cluster(tmp_path / "workers", worker_count=1) as (client, _):
        remote = adc.evaluate(methods, frame, scheduler=client.scheduler.address)
    monkeypatch.setenv("AD_COMPANION_CACHE", str(tmp_path / "other_cache"))
    assert list(remote.table["AP"]) == list(evaluate(methods, frame).table["AP"])
