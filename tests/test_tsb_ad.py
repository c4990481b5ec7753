"""SMD and TSB-AD-M, read from synthetic files in their formats; TSB-AD's metrics; and its leaderboard."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_sensor_readings
from sklearn.metrics import average_precision_score

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.datasets.loading import Case, load_site
from ad_companion.data.datasets.local_formats import read_smd, read_tsb_ad
from ad_companion.evaluation.events import estimate_buffer_length, vus_pr
from ad_companion.evaluation.tsb_ad import TSB_AD_METRICS, compute_tsb_ad_metrics
from ad_companion.studies.arena.evaluation import fit_and_score
from ad_companion.studies.arena.leaderboard import make_leaderboard_jobs, write_leaderboard_file
from ad_companion.studies.arena.metrics import compute_case_metrics
from ad_companion.studies.execution.executors import run_jobs
from ad_companion.studies.execution.runner import plan_tasks

SERIES_NAME = "001_Pump_id_1_Sensor_tr_2_1st_1.csv"
SERIES_TEXT = "0,1,Label\n1.5,10,0\n2.5,20,1\n3.5,30,0\n4.5,40,1\n"
LEADERBOARD_HEADER = "file,Time,AUC-PR,AUC-ROC,VUS-PR,VUS-ROC,Standard-F1,PA-F1,Event-based-F1,R-based-F1,Affiliation-F"


def read_series(directory, content, name=SERIES_NAME):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_tsb_ad([path], [path])


def write_server(directory, name="machine-1-1", labels="0\n1\n1\n0\n", causes="1-3:9,38,9\n", column_count=38):
    readings = ",".join(["0.5"] * column_count) + "\n"
    texts = {"train": 3 * readings, "test": 4 * readings, "test_label": labels, "interpretation_label": causes}
    paths = [directory / "ServerMachineDataset" / part / f"{name}.txt" for part in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return paths[:1], paths[1:]


def test_evaluation_and_tuning_sets_partition_the_200_series(tmp_path, monkeypatch):
    evaluation_numbers = list(load_site("tsb-ad-m").records)
    tuning_numbers = list(load_site("tsb-ad-m-tuning").records)
    assert sorted(map(int, evaluation_numbers + tuning_numbers)) == list(range(1, 201))
    monkeypatch.setenv("AD_COMPANION_DATA", str(tmp_path))
    (tmp_path / "TSB-AD-M").mkdir()
    for number in tuning_numbers:
        (tmp_path / "TSB-AD-M" / SERIES_NAME.replace("001", number)).write_text(SERIES_TEXT)
    cases = adc.load_dataset("tsb-ad-m-tuning").cases
    assert len(cases) == 20
    assert cases[0].name == "004_Pump_id_1_Sensor_tr_2_1st_1"
    assert list(cases[0].train_labels) == list(cases[0].labels) == [False, True]
    with pytest.raises(ValueError, match=r"TSB-AD-M/001_\*\.csv"):
        adc.load_dataset("tsb-ad-m")


@pytest.mark.parametrize(
    "content",
    [
        SERIES_TEXT,
        SERIES_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        SERIES_TEXT.replace(",", "\t").encode("utf-16"),
        SERIES_TEXT.replace(",", ";").replace(".", ","),
        SERIES_TEXT.replace(",", ", "),
        SERIES_TEXT.replace(",", ";").replace(".5", ",500"),
        SERIES_TEXT.upper(),
        SERIES_TEXT.replace("\n", ",\n"),
        "\n" + SERIES_TEXT.replace("\n", "\n\n") + ",,\n",
    ],
)
def test_series_is_split_by_its_name_however_it_was_saved(tmp_path, content):
    series = read_series(tmp_path, content)
    assert series.train.to_dict("list") == {"0": [1.5, 2.5], "1": [10, 20]}
    assert series.test.to_dict("list") == {"0": [3.5, 4.5], "1": [30, 40]}
    assert list(series.labels) == [False, True]


def test_incomplete_rows_are_dropped_before_the_split(tmp_path):
    with pytest.warns(UserWarning, match="dropped"):
        series = read_series(tmp_path, SERIES_TEXT.replace("1.5,10", "1.5,"))
    assert list(series.train["0"]) == [2.5, 3.5]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (SERIES_TEXT, "001_Pump.csv", "training row count"),
        (SERIES_TEXT, SERIES_NAME.replace("tr_2", "tr_4"), "4 training rows"),
        (SERIES_TEXT.replace("Label", "2"), SERIES_NAME, "'Label'"),
        (SERIES_TEXT.replace("30,0", "30,2"), SERIES_NAME, "line 4 is 2"),
        (SERIES_TEXT.replace("30", "broken"), SERIES_NAME, "'broken' at line 4"),
        (SERIES_TEXT.replace("30", "30,7"), SERIES_NAME, "line 4"),
        ("", SERIES_NAME, ""),
    ],
)
def test_invalid_series_error_names_the_file_and_the_cause(tmp_path, content, name, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_series(tmp_path, content, name)


@pytest.mark.parametrize("command", ["reproduce arena --dataset tsb-ad-m", "data fetch smd"])
def test_missing_directory_error_says_how_to_obtain_the_data(tmp_path, monkeypatch, capsys, command):
    monkeypatch.setenv("AD_COMPANION_DATA", str(tmp_path / "missing"))
    assert main(command.split()) == 1
    message = capsys.readouterr().err
    assert "https://" in message and "AD_COMPANION_DATA" in message and "missing" in message


def test_smd_has_28_servers_whose_causes_exclude_the_last_row(tmp_path, monkeypatch):
    monkeypatch.setenv("AD_COMPANION_DATA", str(tmp_path))
    for name in load_site("smd").records:
        write_server(tmp_path, name)
    cases = adc.load_dataset("smd").cases
    case = cases[-1]
    assert (len(cases), case.name, case.train.shape, case.test.shape) == (28, "machine-3-11", (3, 38), (4, 38))
    assert list(case.labels) == [False, True, True, False]
    assert case.causes.to_numpy().tolist() == [[*case.test.index[1:3], "anomaly", ["metric_9", "metric_38"]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": "0\n1\n"}, "2 labels, but .* 4 rows"),
        ({"labels": "0\n1\n3\n0\n"}, "line 3 is 3"),
        ({"causes": "1-3:39\n"}, "channels from 1 to 38"),
        ({"causes": "1:3\n"}, "'1:3' is not first-last:channels"),
        ({"column_count": 37}, "37 columns"),
    ],
)
def test_invalid_server_error_names_the_file_and_the_cause(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=f"machine-1-1.txt.*{message}"):
        read_smd(*write_server(tmp_path, **arguments))


def make_periodic_series(period, row_count):
    noise = np.random.default_rng(0).normal(0, 0.001, row_count)
    return np.sin(2 * np.pi * np.arange(row_count) / period) + noise


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (make_periodic_series(3, 3000), 6),
        (make_periodic_series(5, 3000), 125),
        (make_periodic_series(6, 3000), 6),
        (make_periodic_series(24, 100), 24),
        (make_periodic_series(303, 20_000), 303),
        (make_periodic_series(304, 20_000), 125),
        (np.r_[make_periodic_series(50, 20_000), 9 * make_periodic_series(70, 9000)], 50),
        (np.random.default_rng(0).normal(size=3000), 188),
        (np.ones(500), 125),
    ],
)
def test_buffer_length_matches_tsb_ad(values, expected):
    """The values are from `find_length_rank` of TSB-AD 1.5, on these inputs."""
    assert estimate_buffer_length(values) == expected


def test_buffer_length_keeps_the_lags_across_missing_values():
    values = make_periodic_series(24, 2000)
    values[::7] = np.nan
    assert estimate_buffer_length(values) == 24
    assert estimate_buffer_length(np.full(500, np.nan)) == 125


def make_scores_and_labels(seed):
    labels = np.zeros(900, int)
    for start, stop in (5, 30), (200, 201), (215, 260), (600, 700), (890, 897):
        labels[start:stop] = 1
    return (np.roll(labels, 4) + np.random.default_rng(seed).normal(0, 0.7, 900)).round(1), labels


@pytest.mark.parametrize(
    ("seed", "buffer_length", "expected"),
    [
        (0, 7, [0.559023, 0.789497, 0.53183, 0.761472, 0.520157, 0.991597, 0.858369, 0.321816, 0.940768]),
        (1, 24, [0.510519, 0.796527, 0.587569, 0.849585, 0.546443, 0.983333, 0.813008, 0.489504, 0.907239]),
        (2, 125, [0.531751, 0.815128, 0.722192, 0.91933, 0.531183, 0.977011, 0.75, 0.2915, 0.861702]),
    ],
)
def test_metrics_match_tsb_ad(seed, buffer_length, expected):
    """The values are from `get_metrics` of TSB-AD 1.5, whose standard F1 has 1e-5 added to its denominator."""
    metrics = compute_tsb_ad_metrics(*make_scores_and_labels(seed), buffer_length)
    assert list(metrics) == TSB_AD_METRICS
    assert list(metrics.values()) == pytest.approx(expected, abs=1e-5)


def make_periodic_case():
    readings = make_sensor_readings(900).assign(s0=make_periodic_series(30, 900))
    labels = pd.Series(np.isin(np.arange(900) // 20, [5, 35]), readings.index)
    readings.loc[labels, "s1"] += 2 * readings["s1"].std()
    return Case("one", readings[:500], readings[500:], labels[500:], train_labels=labels[:500])


def test_arena_uses_the_period_as_the_buffer():
    case = make_periodic_case()
    result = fit_and_score(adc.make_detector("spc"), case.train, [case.test])
    (metrics,) = compute_case_metrics(result, [case])
    assert metrics["VUS-PR"] == vus_pr(result.detections[0]["score"], case.labels, 30)


def test_leaderboard_scores_the_training_rows_and_counts_a_rejected_series_as_zero(tmp_path):
    case = make_periodic_case()
    jobs = make_leaderboard_jobs(adc.make_detector("spc"), [case])
    jobs += make_leaderboard_jobs(adc.make_detector("kmeans", window=600), [case])
    results = pd.DataFrame(run_jobs(jobs, workers=1))
    path = write_leaderboard_file(results, "../my method", tmp_path)
    assert path == tmp_path / "Multi_.._my_method.csv"
    assert path.read_text().splitlines()[0] == LEADERBOARD_HEADER

    scores = adc.make_detector("spc").fit(case.train).score(case.readings)
    labels = pd.concat([case.train_labels, case.labels])
    table = pd.read_csv(path)
    assert table["AUC-PR"][0] == pytest.approx(average_precision_score(labels, scores), abs=1e-6)
    assert table["VUS-PR"][0] == pytest.approx(vus_pr(scores, labels, 30), abs=1e-6)
    assert (table.loc[1, TSB_AD_METRICS] == 0).all() and "needs 619 rows" in results["error"][1]


@pytest.mark.slow
def test_reproduce_runs_only_the_leaderboard_on_a_dataset_in_its_format(tmp_path, monkeypatch):
    (tmp_path / "settings.ini").write_text('[arena.smoke]\nmethods = ["pca"]\nborrowed = {}\n')
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(tmp_path / "settings.ini"))
    case = make_periodic_case()
    name = "001_Pump_id_1_Sensor_tr_500_1st_100.csv"
    labels = pd.concat([case.train_labels, case.labels])
    case.readings.assign(Label=labels.astype(int)).to_csv(tmp_path / name, index=False)
    site_path = tmp_path / "pump.toml"
    site_path.write_text(f'layout = "tsb-ad"\nrecords.one = {{ files = ["{name}"], test_files = ["{name}"] }}')
    options = ["--dataset", str(site_path), "--method", "spc", "--profile", "smoke", "--out", str(tmp_path)]
    assert main(["reproduce", "arena", *options]) == 0
    assert list(pd.read_csv(tmp_path / "arena/pump/leaderboard/Multi_spc.csv")["file"]) == [name]
    assert adc.load_result("arena", "table_14", "pump", tmp_path)["VUS-PR"].between(0.01, 1).all()
    assert [path.stem for path in tmp_path.glob("arena/*/notebooks/*.ipynb")] == ["6_leaderboard"]

    tasks, _ = plan_tasks(["arena"], ["sim-ro"], "smoke", [], tmp_path, 0)
    assert tasks and "6_leaderboard" not in [task.notebook.stem for task in tasks]
