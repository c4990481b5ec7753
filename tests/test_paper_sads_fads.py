"""The published results of the SADS/FADS paper, on the authors' data."""

import pandas as pd
import pytest
from conftest import load_real_dataset

from ad_companion.data.cycles import segment_cycles
from ad_companion.data.datasets.downloads import fetch_files
from ad_companion.evaluation.metrics import prediction_metrics
from ad_companion.studies.bench.benchmark import benchmark_feature_selection
from ad_companion.studies.reporting.results import Run
from ad_companion.studies.sads_fads.protocols import AS_PUBLISHED, LEAK_FREE, predict_non_causal_physics
from ad_companion.studies.sads_fads.study import Study
from ad_companion.studies.sads_fads.tables import build_detection_table

OUTPUTS = ["DifferentialPressure", "PermeateConductivity", "ConcentrateFlow", "ConcentratePressure"]


def make_study(output_directory, profile="smoke", dataset="ro"):
    if dataset == "ro":
        load_real_dataset("ro")
    return Study(Run("sads_fads", "test", dataset, profile, 0, output_directory))


def select_protocol(setups, protocol):
    return [setup for setup in setups if setup.protocol == protocol]


def read_published_file(study, file_name):
    (path,) = fetch_files(study.site.source, [file_name])
    return pd.read_excel(path, index_col=0, engine="calamine")


def test_plant_has_89_cycles_of_mean_length_127_4():
    dataset = load_real_dataset("ro")
    cycles = segment_cycles(dataset.cases[0].readings, dataset.site.cycles)
    lengths = cycles.query("cycle >= 0").groupby("cycle").size()
    assert len(lengths) == 89
    assert round(lengths.mean(), 1) == 127.4


def test_fads_reproduces_the_published_r2_and_every_published_alarm(tmp_path):
    study = make_study(tmp_path)
    setups = select_protocol(study.make_setups("FADS", OUTPUTS), AS_PUBLISHED)
    outcomes = study.run_detections(setups)
    assert list(build_detection_table(setups, outcomes)["R2"].round(3)) == [0.650, 0.234, 0.940, 0.993]
    for setup, outcome in zip(setups, outcomes, strict=True):
        published_table = read_published_file(study, study.published_choices["flag_files"][setup.output])
        expected_alarms = published_table.filter(like="Anomaly").iloc[:, 0] == 1
        assert list(outcome.table.index) == list(expected_alarms.index)
        assert list(outcome.table["alarm"]) == list(expected_alarms)


def test_sads_reproduces_the_published_rows_features_and_physics(tmp_path):
    study = make_study(tmp_path)
    setups = select_protocol(study.make_setups("SADS", ["PermeateConductivity"]), AS_PUBLISHED)
    (outcome,) = study.run_detections(setups)
    published_table = read_published_file(study, "ro/published/SADS_PC.xlsx")
    assert list(outcome.table.index) == list(published_table.index)
    assert outcome.features.to_numpy() == pytest.approx(published_table.iloc[:, 1:6].to_numpy())

    readings, split = study.clean_readings("SADS", AS_PUBLISHED)
    predicted = predict_non_causal_physics(readings, split)[-2988:]
    r2_scores = {output: prediction_metrics(readings[output], predicted[output])["R2"] for output in predicted}
    assert round(r2_scores["PermeateConductivity"], 3) == 0.443
    assert round(r2_scores["DifferentialPressure"], 2) == -1.28  # as scipy's curve_fit finds over all five constants


def test_leak_free_fits_do_not_depend_on_the_test_rows(tmp_path):
    def summarize_fits(study):
        setups = study.make_setups("SADS", OUTPUTS[:2]) + study.make_setups("FADS", OUTPUTS[:2])
        summaries = []
        for setup in select_protocol(setups, LEAK_FREE):
            detector = setup.detector.fit(setup.data.train)
            score_sum = detector.score(study.cases["SADS"].train.to_numpy()).sum()
            summaries.append((detector.inputs_, list(detector.output_limits_.nominal), score_sum))
        return summaries

    original = make_study(tmp_path, dataset="sim-ro")
    modified = make_study(tmp_path, dataset="sim-ro")
    for case in modified.run.dataset.cases:
        case.raw.iloc[len(case.train) :] = case.test.to_numpy()[::-1] * 1.05
    assert not original.clean_readings("SADS")[0].equals(modified.clean_readings("SADS")[0])
    assert summarize_fits(original) == summarize_fits(modified)


def test_feature_selection_finds_the_sensors_of_the_published_features():
    load_real_dataset("ro")
    published_sensors = {"Recovery", "FeedFlow", "FeedConductivity", "FeedTemperature", "FeedPressure", "PermeateFlow"}
    feature_names = benchmark_feature_selection()["selection_features"]
    selected_sensors = {word for name in feature_names for word in name.split() if word[0].isupper()}
    assert len(selected_sensors & published_sensors) >= 4
    assert len(selected_sensors - published_sensors) <= 1


@pytest.mark.slow
def test_sads_as_published_matches_table_5_over_five_seeds(tmp_path):
    study = make_study(tmp_path, "standard")
    setups = select_protocol(study.make_setups("SADS"), AS_PUBLISHED)
    results = build_detection_table(setups, study.run_detections(setups))
    means = results.groupby("output").mean(numeric_only=True).loc[OUTPUTS]
    assert list(means["R2"]) == pytest.approx([0.543, 0.403, 0.997, 0.932], abs=0.1)
    assert list(means["MAE"]) == pytest.approx([2.48, 1.35, 0.65, 6.72], rel=0.2)
    assert list(means["threshold"]) == pytest.approx([9.36, 6.28, 1.65, 17.7], rel=0.2)
