"""Equal conditions within each comparison, and the rows that `reproduce --method` adds."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings

import ad_companion as adc
from ad_companion.core.settings import get_settings
from ad_companion.detectors.adapter import Borrowed
from ad_companion.detectors.latad.detector import LatAD
from ad_companion.detectors.neural import training
from ad_companion.studies.arena.comparison import Arena
from ad_companion.studies.arena.methods import make_methods
from ad_companion.studies.arena.summary import get_average_precisions
from ad_companion.studies.comparisons import apply_shared_parameters, get_extra_factories
from ad_companion.studies.dtsmixnet import study as dtsmixnet
from ad_companion.studies.execution.runner import reproduce
from ad_companion.studies.latad import study as latad
from ad_companion.studies.nstnet import comparison as nstnet
from ad_companion.studies.reporting.results import Run, read_log

PROFILES = get_settings("run")["profiles"]
BUDGET_PARAMETERS = ("epoch_windows", "epochs", "patience", "least_gain")
EXTRA_NETWORK = "grn"  # its defaults differ from every budget, and it smooths its scores
WINDOWED = "extra_detectors.LaggedChange"
WINDOWLESS = "user_classes.MedianDistance"
REJECTING = "extra_detectors.RejectingDetector"


def make_run(paper, dataset, profile, out, extra_methods):
    run = Run(paper, "test", dataset, profile, 0, out)
    run.extra_methods = extra_methods
    return run


def build_nstnet_detectors(profile, out):
    run = make_run("nstnet", "all", profile, out, [EXTRA_NETWORK])
    study = SimpleNamespace(run=run, profile_settings=get_settings("nstnet", profile))
    methods = nstnet.make_baselines() | nstnet.NSTNET | nstnet.NSTNET_BP | nstnet.make_extra_methods(study)
    return {label: nstnet.build_detector(study, method, 0) for label, method in methods.items()}


def build_latad_detectors(profile, out):
    study = latad.LatADStudy(make_run("latad", "sim-water", profile, out, [EXTRA_NETWORK]))
    return {label: study.build_detector(label, 0) for label in latad.DETECTOR_NAMES | study.extra_factories}


def build_dtsmixnet_detectors(profile, out):
    study = dtsmixnet.Study(make_run("dtsmixnet", "sim-water", profile, out, [EXTRA_NETWORK]))
    sources = dtsmixnet.BASELINES | {"DTS-MixNet": "dtsmixnet"} | get_extra_factories(study.run)
    return {label: study.build_detector((source, {}), 0) for label, source in sources.items()}


def build_arena_detectors(profile, out):
    """The arena's methods, with `least_gain` relative to the scale of each network's loss."""
    methods = make_methods(profile, "batadal")
    for name, loss_scale in {"tranad": 0.01, "usad": 0.1, "dagmm": 0.1}.items():
        if name in methods:
            methods[name].set_params(least_gain=round(methods[name].least_gain / loss_scale, 9))
    return methods


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    "build_detectors", [build_nstnet_detectors, build_latad_detectors, build_dtsmixnet_detectors, build_arena_detectors]
)
def test_the_methods_of_a_comparison_get_equal_effort_and_smoothing(build_detectors, profile, tmp_path):
    detectors = build_detectors(profile, tmp_path)
    parameters = {label: detector.get_params() for label, detector in detectors.items()}
    assert {values.get("smoothing", 1) for values in parameters.values()} == {1}

    networks = {label: values for label, values in parameters.items() if "epochs" in values}
    fixed_schedules = [networks.pop(label) for label in detectors if isinstance(detectors[label], LatAD)]
    budgets = {label: tuple(values[name] for name in BUDGET_PARAMETERS) for label, values in networks.items()}
    assert len(set(budgets.values())) <= 1, budgets
    for epoch_windows, epoch_limit, _, _ in budgets.values():
        for values in fixed_schedules:
            assert values["epoch_windows"] == epoch_windows
            assert values["pretrain"] + values["epochs"] == min(epoch_limit, 70)  # the paper's 30 and 40 epochs


def test_the_arena_ranks_auto_with_the_same_smoothing_as_its_rivals():
    index = pd.MultiIndex.from_product([["plant"], ["auto", "pca"]], names=["dataset", "method"])
    summaries = pd.DataFrame({"AP": 0.2, "AP at best": 0.5, "effort": "quick"}, index)
    assert get_average_precisions(summaries)["plant"].to_dict() == {"auto": 0.5, "pca": 0.5}


@pytest.mark.parametrize(("name", "parameters"), [("autoencoder", {"stride": 1}), ("sads", {"outputs": ["s0"]})])
def test_a_network_trains_within_its_budget(name, parameters, monkeypatch):
    epoch_sizes = []
    sample_epoch_rows = training.sample_epoch_rows

    def record_epoch_size(row_indices, config):
        epoch_rows = sample_epoch_rows(row_indices, config)
        epoch_sizes.append(len(epoch_rows))
        return epoch_rows

    monkeypatch.setattr(training, "sample_epoch_rows", record_epoch_size)
    detector = adc.make_detector(name, "smoke", **parameters)
    apply_shared_parameters(detector, epoch_windows=40, epochs=9, patience=2, least_gain=1e9)
    assert detector.fit(make_sensor_readings(300)).converged_
    assert epoch_sizes == [40, 40, 40]  # no epoch after the first gains 1e9


def test_a_borrowed_model_keeps_its_window():
    assert apply_shared_parameters(Borrowed(window=21), window=12).window == 21


def test_gdn_has_the_neighbor_count_of_each_paper(tmp_path):
    assert build_nstnet_detectors("paper", tmp_path)["GDN"].neighbours == 5  # NST-Net, Table A3
    assert build_latad_detectors("smoke", tmp_path)["GDN"].neighbours == 15  # GDN's paper, for SWaT
    assert build_dtsmixnet_detectors("smoke", tmp_path)["GDN"].neighbours == 15
    assert make_methods("paper", "wadi")["gdn"].neighbours == 30


def test_an_extra_method_does_not_replace_a_row_with_its_label(tmp_path):
    run = make_run("arena", "all", "smoke", tmp_path, ["spc", "pca"])
    assert list(get_extra_factories(run, ["spc"])) == ["spc (extra)", "pca"]


def test_an_extra_method_equals_the_baseline_that_it_names(tmp_path):
    study = dtsmixnet.Study(make_run("dtsmixnet", "sim-water", "smoke", tmp_path, ["gdn"]))
    (factory,) = get_extra_factories(study.run).values()
    assert study.make_fit_job(0, (factory, {})).key == study.make_fit_job(0, ("gdn", {})).key is not None


def test_the_arena_omits_an_extra_method_that_rejects_the_data(tmp_path, monkeypatch, capsys):
    settings_path = tmp_path / "settings.ini"
    settings_path.write_text('[arena.smoke]\nmethods = ["pca"]\nborrowed = {}\n')
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(settings_path))
    arena = Arena(make_run("arena", "sim-water", "smoke", tmp_path, [WINDOWLESS, REJECTING, "pca"]))
    accepted_label, rejecting_label = arena.extra_factories
    results = arena.evaluate_all({})
    assert set(results.query("effort != 'control'")["method"]) == {"pca", accepted_label}
    assert f"{rejecting_label} is left out: this detector accepts no data" in capsys.readouterr().out


COMPARISONS = {
    "sads_fads": ["section_4_2", "figure_22", "figure_23", "figure_24", "figure_25", "table_09", "fast_data"],
    "nstnet": [
        *["table_03", "table_03_masked", "table_03_training", "section_4_1", "section_4_1_bp"],
        *["table_04", "section_4_1_memory", "table_a5"],
    ],
    "latad": [
        *["table_03", "table_03_oracle", "table_03_training", "figure_01", "table_04"],
        *["section_6", "section_6_operation"],
    ],
    "dtsmixnet": ["table_05", "table_05_training", "table_05_thresholds", "section_5_5"],
    "arena": ["figure_01", "table_01", "table_02", "table_03", "table_07", "table_09", "table_09_outputs"],
}
TIMED_ITEMS = {("nstnet", "table_04"), ("nstnet", "section_4_1_memory"), ("arena", "table_03")}


def read_sentences(directory):
    records = (record for entry in read_log(directory).values() for record in entry["items"])
    return [record["text"] for record in records if record["kind"] == "sentence"]


@pytest.mark.slow
@pytest.mark.parametrize("paper", COMPARISONS)
def test_extra_methods_add_rows_to_every_comparison_and_change_nothing_else(paper, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    (dataset,) = get_settings(paper, "smoke")["datasets"]
    items = COMPARISONS[paper]
    extra_methods = [WINDOWED, WINDOWLESS, REJECTING]
    assert not reproduce([paper], [], "smoke", items, tmp_path / "plain")
    assert not reproduce([paper], [], "smoke", items, tmp_path / "extra", methods=extra_methods)
    *labels, rejecting_label = get_extra_factories(make_run(paper, "all", "smoke", tmp_path, extra_methods))

    for item in items:
        expected = adc.load_result(paper, item, dataset, tmp_path / "plain")
        actual = adc.load_result(paper, item, dataset, tmp_path / "extra")
        assert all(label in actual.to_csv() for label in labels), item
        assert rejecting_label not in actual.to_csv()
        if (paper, item) not in TIMED_ITEMS:
            pd.testing.assert_frame_equal(actual.loc[expected.index, expected.columns], expected, check_dtype=False)

    sentences = read_sentences(tmp_path / "extra" / paper / dataset)
    is_notice = np.char.endswith(sentences, "this detector accepts no data")
    assert is_notice.any()
    assert list(np.array(sentences)[~is_notice]) == read_sentences(tmp_path / "plain" / paper / dataset)
    if paper != "arena":  # it has no claims
        scorecards = [pd.read_csv(tmp_path / name / "scorecard.csv") for name in ("plain", "extra")]
        pd.testing.assert_series_equal(*(scorecard["verdict"] for scorecard in scorecards))
