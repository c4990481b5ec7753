"""The labeled datasets. HAI, SWaT and WADI are read from synthetic files in the formats of the real ones."""

import numpy as np
import pandas as pd
import pytest
from conftest import load_real_dataset, make_sensor_readings
from sklearn.covariance import LedoitWolf
from sklearn.preprocessing import StandardScaler

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.datasets.loading import get_site_path
from ad_companion.data.datasets.public_formats import read_batadal, read_logan, read_msl
from ad_companion.data.sim_water import IN_RANGE_ATTACKS, simulate_water
from ad_companion.evaluation.difficulty import compute_window_labels
from ad_companion.evaluation.metrics import ranking_metrics
from ad_companion.studies.latad.preparation import prepare_cases


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AD_COMPANION_DATA", str(tmp_path))
    for name in ("hai", "swat", "wadi"):
        (tmp_path / name).mkdir()
    return tmp_path


def make_times(start, row_count):
    return pd.date_range(start, periods=row_count, freq="s")


def compute_mahalanobis_scores(case):
    scaler = StandardScaler().fit(case.train)
    return LedoitWolf().fit(scaler.transform(case.train)).mahalanobis(scaler.transform(case.test))


@pytest.mark.parametrize(
    ("name", "case_count", "column_count", "metric", "anomaly_rate", "expected_metric"),
    [
        ("batadal", 2, 43, "AP", 0.156, 0.715),
        ("asd", 12, 19, "AP", 0.046, 0.357),
        ("tep", 21, 52, "AUROC", 0.833, 0.906),
    ],
)
@pytest.mark.usefixtures("unrounded_batadal")
def test_real_benchmark_matches_its_reference_values(
    name, case_count, column_count, metric, anomaly_rate, expected_metric
):
    cases = load_real_dataset(name).cases
    assert len(cases) == case_count
    assert {case.test.shape[1] for case in cases} == {column_count}
    assert np.mean([case.labels.mean() for case in cases]) == pytest.approx(anomaly_rate, abs=0.001)
    metric_values = [ranking_metrics(compute_mahalanobis_scores(case), case.labels)[metric] for case in cases]
    assert np.mean(metric_values) == pytest.approx(expected_metric, abs=0.01)
    assert all(set(variables) <= set(case.test) for case in cases for variables in case.causes["variables"])


def test_batadal_training_file_is_rounded_like_its_test_files(tmp_path):
    (tmp_path / "train.csv").write_text("DATETIME,P_J280,ATT_FLAG\n06/01/14 00,2.976,0\n06/01/14 01,2.9849,0\n")
    (tmp_path / "test.csv").write_text("DATETIME, P_J280\n04/07/16 00,2.98\n04/07/16 01,2.97\n")
    benchmark = read_batadal([tmp_path / "train.csv"], [tmp_path / "test.csv"])
    assert list(benchmark.train["P_J280"]) == [2.98, 2.98]
    assert list(benchmark.test["P_J280"]) == [2.98, 2.97]


def test_real_batadal_has_the_same_precision_in_training_and_test():
    for case in load_real_dataset("batadal").cases:
        assert case.train.equals(case.train.round(2))
        assert case.test.equals(case.test.round(2))


def test_real_batadal_has_its_published_labels_and_causes():
    cases = load_real_dataset("batadal").cases
    assert [case.labels.sum() for case in cases] == [492, 407]
    assert [len(case.causes) for case in cases] == [7, 7]
    assert cases[1].causes["variables"][2] == ["F_PU3", "S_PU3"]
    assert "ATT_FLAG" not in cases[0].test


def test_real_asd_has_its_published_causes():
    case = load_real_dataset("asd").cases[0]
    fault = case.causes.iloc[0]
    assert list(case.test.index.get_indexer([fault.start, fault.end])) == [760, 765]
    assert fault.variables[0] == "metric_4"


def test_real_msl_has_its_published_counts():
    """The row counts are those of the benchmark's literature, and the 36 anomalies those of Hundman et al."""
    cases = load_real_dataset("msl").cases
    assert len(cases) == 27
    assert {case.test.shape[1] for case in cases} == {55}
    assert sum(len(case.train) for case in cases) == 58_317
    assert sum(len(case.test) for case in cases) == 73_729
    assert sum(len(case.causes) for case in cases) == 36
    assert sum(case.labels.sum() for case in cases) == 7_766


def test_msl_includes_both_ends_of_an_anomaly_and_rejects_pickles(tmp_path):
    paths = [tmp_path / name for name in ("train.npy", "A-1.npy", "anomalies.csv")]
    np.save(paths[0], np.zeros((5, 55)))
    np.save(paths[1], np.eye(8, 55))
    paths[2].write_text(
        "chan_id,spacecraft,anomaly_sequences,class,num_values\n"
        'A-1,SMAP,"[[0, 7]]",[point],8\nA-1,MSL,"[[6, 7], [1, 3]]","[point, contextual]",8\n'
    )
    site_text = "layout = 'msl'\nrecords.a = { files = ['train.npy'], test_files = ['A-1.npy', 'anomalies.csv'] }"
    (tmp_path / "site.toml").write_text(site_text)
    (case,) = adc.load_dataset(tmp_path / "site.toml").cases
    assert list(case.labels) == [0, 1, 1, 1, 0, 0, 1, 1]
    assert list(case.causes["fault"]) == ["contextual", "point"]
    assert list(case.test["telemetry"]) == [1, 0, 0, 0, 0, 0, 0, 0]
    assert case.train.index[-1] < case.test.index[0]
    with pytest.raises(ValueError, match="0 rows for the MSL channel train"):
        read_msl(paths[:1], [paths[0], paths[2]])
    np.save(paths[0], np.zeros((5, 55), object))
    with pytest.raises(ValueError, match="allow_pickle"):
        read_msl(paths[:1], paths[1:])


def test_real_logan_has_the_rows_and_qualifiers_of_its_files():
    """The expected values were counted in the CSV files, without the reader."""
    cases = load_real_dataset("logan").cases
    assert [len(case.readings) for case in cases] == [12_816, 18_668, 25_881, 30_450]
    assert [case.labels.sum() for case in cases] == [519, 1_583, 967, 472]
    assert [case.train.isna().all(axis=1).sum() for case in cases] == [172, 5_527, 4_774, 714]
    assert all(case.readings.min(axis=None) > -9999 for case in cases)


def test_logan_hides_faulty_training_rows_and_reads_no_corrected_column(tmp_path):
    table = pd.DataFrame({"datetime": pd.date_range("2019-01-01", periods=8, freq="15min")})
    for name in ("temp", "cond", "ph", "do", "turb"):
        table[[name, f"{name}_cor", f"{name}_qual"]] = [1.5, 99, np.nan]
    table.loc[[1, 5], "ph_qual"] = 7
    table.loc[6, "do_qual"] = 4
    table.loc[7, "turb_qual"] = 4
    table.loc[[2, 4], "temp"] = -9999
    path = tmp_path / "station.csv"
    table.to_csv(path, index=False, na_rep="NULL")
    train, test, _, causes, *_ = read_logan([path], [path])
    assert list(test) == ["temp", "cond", "ph", "do"]
    assert list(train.count(axis=1)) == [4, 0, 3, 4]
    assert list(test.count(axis=1)) == [3, 4, 4, 4]
    assert set(test.stack().dropna()) == {1.5}
    assert causes.to_numpy().tolist() == [[test.index[1], test.index[2], "sensor fault", ["ph", "do"]]]


def test_hai_excludes_training_attacks_and_is_windowed_as_one_recording(data_directory):
    start_times = {
        "train1": "2019-09-11 20:00",
        "test1": "2019-10-29 13:35",
        "train2": "2019-11-01 20:00",
        "test2": "2019-11-04 15:30",
    }
    for name, start in start_times.items():
        is_attack = ((np.arange(400) >= 300) & (name != "train1")).astype(int)
        readings = {"P1_B3004": is_attack * 99.0, "P1_LIT01": 1.5, "P1_B2016": 1, "P1_B3005": 1}
        flags = {"attack": is_attack, "attack_P1": is_attack, "attack_P2": 0, "attack_P3": 0}
        table = pd.DataFrame({"time": make_times(start, 400)} | readings | flags)
        table.to_csv(data_directory / "hai" / f"{name}.csv.gz", sep=";", index=False)
    site_without_checksums = get_site_path("hai").read_text().partition("[source]")[0]
    (data_directory / "hai.toml").write_text(site_without_checksums)

    dataset = adc.load_dataset(data_directory / "hai.toml")
    assert [len(case.train) for case in dataset.cases] == [400, 700]
    assert dataset.cases[1].train["P1_B3004"].max() == 0
    for case in dataset.cases:
        assert case.train.index[-1] < case.test.index[0]
        assert list(case.test) == ["P1_B3004", "P1_LIT01", "P1_B2016", "P1_B3005"]
    assert dataset.cases[0].labels.sum() == 100
    assert dataset.cases[0].causes["variables"][0] == ["P1_B3004", "P1_LIT01"]

    (concatenated,) = prepare_cases(dataset)
    assert concatenated.causes[["start", "end"]].to_numpy().tolist() == [[300, 399], [460, 799]]
    assert len(concatenated.train) == 700
    assert len(compute_window_labels(concatenated.labels, 60, 30)) == (800 - 60) // 30 + 1


def make_swat_table(start, labels):
    times = [f" {time:%d/%m/%Y} {time.hour % 12 or 12}:{time:%M:%S %p}" for time in make_times(start, len(labels))]
    flow = np.arange(len(labels)) / 4
    return pd.DataFrame({" Timestamp": times, "FIT101": flow, " MV101": 2, "Normal/Attack": labels})


def write_swat_file(table, path, file_format):
    if file_format == "xlsx":
        with pd.ExcelWriter(path) as writer:
            table.to_excel(writer, index=False, startrow=1)
            writer.sheets["Sheet1"].write(0, 1, "P1")
        return
    separator = ";" if "semicolons" in file_format else ","
    decimal = "," if separator == ";" else "."
    title = "" if "without" in file_format else f"{separator}P1{separator}{separator}\r\n"
    body = table.to_csv(index=False, sep=separator, decimal=decimal, lineterminator="\r\n")
    path.write_text("\ufeff" + title + body, "utf-8", newline="")


@pytest.mark.parametrize("file_format", ["xlsx", "csv", "csv with semicolons", "csv without a title"])
def test_swat_reads_the_newest_edition_in_each_format(data_directory, file_format):
    test_labels = ["Normal"] * 14 + ["Attack"] * 30 + ["A ttack"] * 6 + ["Normal"] * 50
    tables = {
        "Normal_v0": make_swat_table("2015-12-22 16:00", ["Normal"] * 9),
        "Normal_v1": make_swat_table("2015-12-22 23:55", ["Normal"] * 1000),
        "Attack_v0": make_swat_table("2015-12-28 10:29:00", test_labels),
    }
    extension = file_format.split()[0]
    for name, table in tables.items():
        write_swat_file(table, data_directory / "swat" / f"SWaT_Dataset_{name}.{extension}", file_format)

    dataset = adc.load_dataset("swat")
    (case,) = dataset.cases
    assert case.train.index.equals(make_times("2015-12-22 23:55", 1000))
    assert list(case.train) == ["FIT101", "MV101"]
    assert case.test["FIT101"].iloc[1] == 0.25
    assert case.labels.sum() == 36
    assert list(case.causes["variables"]) == [["MV101"]]

    (downsampled,) = prepare_cases(dataset)
    assert len(downsampled.train) == 78
    assert list(downsampled.labels) == [False] * 20 + [True] * 4


def make_wadi_table(row_numbers, times, time_column):
    return pd.DataFrame(
        {
            "Row": row_numbers,
            "Date": [f"{time.month}/{time.day}/{time.year}" for time in times],
            "Time": time_column,
            "1_MV_001_STATUS": np.arange(len(times)) % 3,
            "2_LS_001_AL": None,
            "2B_AIT_002_PV": ["1.#QNAN"] + ["8.5"] * (len(times) - 1),
        }
    )


def test_wadi_first_edition_takes_labels_from_the_site_file(data_directory):
    for name, start, preamble in [
        ("14days", "2017-09-25 18:00", "Created: x\nNumber of rows: 1\nInterval: 1\n\n"),
        ("attackdata", "2017-10-09 19:24:50", ""),
    ]:
        times = make_times(start, 40)
        table = make_wadi_table(np.arange(40) + 1, times, [f"{time.hour - 12}:{time:%M:%S}.000 PM" for time in times])
        paths = {column: rf"\\PLANT\LOG_DATA\SUTD_WADI\LOG_DATA\{column}" for column in table.columns[3:]}
        text = preamble + table.rename(columns=paths).to_csv(index=False)
        (data_directory / "wadi" / f"WADI_{name}.csv").write_text(text)

    dataset = adc.load_dataset("wadi")
    (case,) = dataset.cases
    assert list(case.test) == ["1_MV_001_STATUS", "2B_AIT_002_PV"]
    assert case.train.index[0] == pd.Timestamp("2017-09-25 18:00")
    assert np.isnan(case.test["2B_AIT_002_PV"].iloc[0])
    assert list(case.labels) == [False] * 10 + [True] * 30
    assert list(prepare_cases(dataset)[0].labels) == [False, True, True, True]


def test_wadi_second_edition_takes_timestamps_from_row_numbers(data_directory):
    train = make_wadi_table(np.r_[1:21, 262_821:262_841], make_times("2017-09-25", 40), "00:00.0")
    train.to_csv(data_directory / "wadi" / "WADI_14days_new.csv", index=False)
    test = make_wadi_table(np.arange(40) + 5091, make_times("2017-10-09", 40), "24:50.0")
    test = test.rename(columns={"Row": "Row ", "Date": "Date "})
    test["Attack LABLE (1:No Attack, -1:Attack)"] = np.where(np.arange(40) >= 13, -1, 1)
    text = "0,1,2,3,4,5,6\n" + test.to_csv(index=False) + ",,,,,,1\n5132,,,,,,1\n"
    (data_directory / "wadi" / "WADI_attackdataLABLE.csv").write_text(text)

    (case,) = adc.load_dataset("wadi").cases
    assert case.train.index.diff().max() == pd.Timedelta("73h") + pd.Timedelta("1s")
    assert case.test.shape == (40, 2)
    assert case.labels.idxmax() == pd.Timestamp("2017-10-09 19:25:03")


@pytest.mark.usefixtures("data_directory")
@pytest.mark.parametrize("command", ["reproduce latad --dataset swat", "data fetch swat", "reproduce --dataset wadi"])
def test_missing_restricted_dataset_error_says_how_to_obtain_it(capsys, command):
    arguments = command.split()
    assert main(arguments) == 1
    message = capsys.readouterr().err
    for expected in ("iTrust", "https://", "AD_COMPANION_DATA", f"{arguments[-1]}/"):
        assert expected in message


def test_swat_invalid_label_error_names_the_file(data_directory):
    table = make_swat_table("2015-12-22", ["Normal", "Nromal"])
    for name in "Normal_v0", "Attack_v0":
        table.to_csv(data_directory / "swat" / f"SWaT_Dataset_{name}.csv", index=False)
    with pytest.raises(ValueError, match=r"Normal_v0\.csv.*Nromal"):
        adc.load_dataset("swat")


def test_swat_ignores_a_trailing_separator_and_requires_labels(data_directory):
    table = make_swat_table("2015-12-22", ["Normal"] * 2)
    train_path = data_directory / "swat" / "SWaT_Dataset_Normal_v0.csv"
    test_path = data_directory / "swat" / "SWaT_Dataset_Attack_v0.csv"
    for path in train_path, test_path:
        table.to_csv(path, index=False)
        path.write_text(path.read_text().replace("\n", ",\n"))
    assert list(adc.load_dataset("swat").cases[0].test) == ["FIT101", "MV101"]

    for invalid_table in table.iloc[:, :-1], table.assign(**{"Normal/Attack": None}), table[:0]:
        invalid_table.to_csv(test_path, index=False)
        with pytest.raises(ValueError, match="missing or empty"):
            adc.load_dataset("swat")


def write_site_with_event(directory, variables):
    make_sensor_readings(100).to_csv(directory / "plant.csv")
    path = directory / "plant.toml"
    path.write_text(f"""
        events = [{{ start = 2024-01-01T01:30:00, end = 2024-01-01T01:32:00, variables = {variables} }}]
        records.main.files = ["plant.csv"]
    """)
    return path


@pytest.mark.parametrize("variables", [["s1"], []])
def test_site_events_become_labels(tmp_path, variables):
    (case,) = adc.load_dataset(write_site_with_event(tmp_path, variables)).cases
    assert list(np.flatnonzero(case.labels)) == [10, 11, 12]


def test_site_event_with_an_unknown_variable_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="no variable 's9'"):
        adc.load_dataset(write_site_with_event(tmp_path, ["s9"]))


def test_simulated_waterworks_conserves_mass():
    normal = simulate_water(seed=3).readings[:5400]
    net_inflow = normal["inflow 3"] - normal["outflow 3"] - normal["inflow 4"]
    inlet_flow = normal["inflow 3"][normal["valve 3"] == 1].mean()
    level_change = normal["level 3"].diff()
    assert (level_change - 3 * net_inflow / inlet_flow).std() < 0.5 < level_change.std()


def test_only_in_range_attacks_stay_within_the_normal_range():
    readings, causes = simulate_water(seed=3)
    normal = readings[:5400]
    for attack in causes.itertuples():
        target = attack.variables[-1]
        is_in_range = readings[target][attack.start : attack.end].between(normal[target].min(), normal[target].max())
        assert (is_in_range.mean() > 0.95) == (attack.fault in IN_RANGE_ATTACKS), attack


def test_simulated_waterworks_has_nine_columns_for_each_stage():
    assert simulate_water(500, stages=9).readings.shape == (500, 81)
