"""The benchmark's command, harness and memory measurement. No test asserts a run time."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.studies.bench.benchmark import PAPER_CASES
from ad_companion.studies.bench.detectors import make_detector_group
from ad_companion.studies.bench.harness import summarize_results


def test_bench_command_prints_every_measurement_as_json(capsys):
    assert main(["bench", "dtw", "detector.spc", "--size", "small", "--json"]) == 0
    results = pd.DataFrame(json.loads(capsys.readouterr().out)["races"])
    detector_features = {f"spc: {step}" for step in ("fit", "score", "explain", "one row", "save", "load")}
    assert set(results["feature"]) == {"DTW", *detector_features}
    assert (results["seconds"] > 0).all()
    assert results.query("feature == 'DTW'")["check"].std() < 1e-4


@pytest.mark.parametrize("arguments", ["fastest", "dtw --size huge"])
def test_bench_command_reports_an_unknown_name_or_size(arguments, capsys):
    assert main(["bench", *arguments.split()]) == 1
    assert arguments.split()[-1] in capsys.readouterr().err


def test_paper_cases_have_their_documented_names():
    expected = "selection nst nst_memory nst_training latad latad_accuracy dts dts_memory auto_memory"
    assert set(PAPER_CASES) == set(expected.split())


@pytest.mark.parametrize("name", adc.list_detectors())
def test_every_detector_runs_its_benchmark_cases(name):
    results = {case.name: case.workload() for case in make_detector_group(name).make_cases(160)}
    assert results[f"{name}: load"].iloc[0] == pytest.approx(results[f"{name}: score"].iloc[-1], rel=1e-3)


def test_summary_compares_with_the_fastest_reference_at_each_size():
    records = [("usual", "ours", 1, 10), ("usual", "a", 3, 0), ("usual", "b", 4, 0)]
    records += [("large", "ours", 11, 80), ("large", "a", 55, 0), ("large", "b", 22, 0)]
    results = pd.DataFrame(records, columns=["size", "runner", "seconds", "megabytes"])
    summary = summarize_results(results.assign(feature="sum", check=0.0, wraps=False)).loc["sum"]
    assert list(summary[["ratio, usual", "ratio, large", "time growth", "memory growth"]]) == [3, 2, 11, 8]


def test_peak_memory_of_a_process_excludes_its_parent():
    allocation = np.ones(50_000_000)  # 400 MB
    code = "from ad_companion.studies.bench.timing import get_peak_megabytes; print(get_peak_megabytes())"
    child_peak = int(subprocess.check_output([sys.executable, "-c", code]))
    assert 5 < child_peak < allocation.nbytes / 1e6 / 2
