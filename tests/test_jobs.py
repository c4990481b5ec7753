"""The cache must miss whenever a result could change, and only then."""

import ast
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import make_sensor_readings
from filelock import FileLock

import ad_companion as adc
from ad_companion.core.code_digests import _read_module, compute_code_digests, find_dependencies
from ad_companion.detectors.adapter import Borrowed
from ad_companion.detectors.sads_fads.fads import FADS
from ad_companion.studies.execution.estimates import (
    estimate_job_size,
    estimate_seconds,
    get_cache_directory,
    load_job_times,
)
from ad_companion.studies.execution.executors import PLAN_VARIABLE, CacheMissError, run_jobs
from ad_companion.studies.execution.jobs import LIBRARIES, Job, fit_detector, get_library_versions

PACKAGE_DIRECTORY = Path(adc.__file__).parent
MAHALANOBIS = "ad_companion.studies.arena.mahalanobis.Mahalanobis"
PRINT_KEY_SCRIPT = """
import numpy as np, pandas as pd
from ad_companion.detectors.sads_fads.fads import FADS
from ad_companion.studies.execution.jobs import Job, fit_detector
print(Job(fit_detector, FADS(), pd.DataFrame(np.eye(3))).key)
"""


class CustomFADS(FADS):
    pass


def copy_package(destination):
    return shutil.copytree(PACKAGE_DIRECTORY, destination, ignore=shutil.ignore_patterns("__pycache__"))


def clear_digest_caches():
    for function in (_read_module, find_dependencies, compute_code_digests):
        function.cache_clear()


def get_cache_modification_times():
    return {path: path.stat().st_mtime_ns for path in get_cache_directory().glob("*.pickle")}


def test_key_changes_with_any_change_to_data_or_parameters():
    frame = make_sensor_readings(100)
    perturbed = frame.copy()
    perturbed.iloc[50, 1] += 1e-12
    frames = [frame, perturbed, frame.shift(freq="1s"), frame.add_suffix("x"), frame[:-1], frame.tz_localize("UTC")]
    detectors = [FADS(max_gap=11), FADS(cycles=adc.CycleRule("s0", 1)), FADS(cycles=adc.CycleRule("s0", 2))]
    keys = [Job(fit_detector, FADS(), train).key for train in frames]
    keys += [Job(fit_detector, detector, frame).key for detector in detectors]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert Job(fit_detector, FADS(), frame.copy()).key == keys[0]


@pytest.mark.parametrize(
    ("module", "old_text", "new_text", "changes_key"),
    [
        ("detectors/sads_fads/fads.py", "self.warmup_ = 1", "self.warmup_ = 2", True),
        ("alarms/static.py", "sigma_count: float = 3.0", "sigma_count: float = 3.5", True),
        ("studies/execution/jobs.py", "Return a copy of", "Create a copy of", False),
        ("studies/reporting/plots.py", "markersize=4.5", "markersize=9", False),
    ],
)
def test_key_depends_on_executed_code_but_not_on_docstrings_or_plots(tmp_path, module, old_text, new_text, changes_key):
    def compute_key():
        command = [sys.executable, "-Bc", PRINT_KEY_SCRIPT]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    path = copy_package(tmp_path / "ad_companion") / module
    original_key = compute_key()
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))
    assert (compute_key() != original_key) == changes_key


def test_experiments_do_not_depend_on_plots_or_tables():
    modules = compute_code_digests("ad_companion.studies.sads_fads.experiments")
    assert "ad_companion.detectors.neural.training" in modules
    assert not [name for name in modules if name.endswith(("theme", "plots", "figures", "tables"))]


def test_run_jobs_preserves_order_with_workers_and_then_reads_the_cache():
    frames = [make_sensor_readings(seed=seed) for seed in (1, 2, 1, 3)]
    jobs = [Job(fit_detector, FADS(), frame) for frame in frames]
    expected = [FADS().fit(frame).confidence_scale_ for frame in frames]
    assert [detector.confidence_scale_ for detector in run_jobs(jobs, workers=2)] == pytest.approx(expected)
    modification_times = get_cache_modification_times()
    assert len(modification_times) == 3
    assert [detector.confidence_scale_ for detector in run_jobs(jobs, workers=1)] == pytest.approx(expected)
    assert get_cache_modification_times() == modification_times


def test_job_that_another_process_has_locked_is_postponed():
    jobs = [Job(fit_detector, FADS(), make_sensor_readings(row_count, 3)) for row_count in (201, 202)]
    first_path, second_path = (get_cache_directory() / f"{job.key}.pickle" for job in jobs)
    with ThreadPoolExecutor(1) as pool:
        with FileLock(get_cache_directory() / "locks" / jobs[0].key):
            future = pool.submit(run_jobs, jobs, workers=1)
            deadline = time.monotonic() + 60
            while not second_path.exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert not first_path.exists()
        detectors = future.result()
    assert detectors[0].calibration_.training_interval[1] < detectors[1].calibration_.training_interval[1]


def test_a_detector_with_opaque_state_and_its_dependent_jobs_bypass_the_cache():
    detector = CustomFADS()
    detector.source = object()
    dependency = Job(fit_detector, detector, make_sensor_readings())
    job = Job(fit_detector, dependency, make_sensor_readings(seed=1))
    assert isinstance(run_jobs([job])[0], CustomFADS)
    assert job.key is None
    assert not list(get_cache_directory().glob("*.pickle"))


@pytest.mark.parametrize(
    ("module", "expected_changes"),
    [
        ("studies/arena/mahalanobis.py", [True, False, False, False]),
        ("detectors/baselines/spc.py", [False, True, False, True]),
    ],
)
def test_key_covers_code_named_by_dotted_path_or_registry_name(
    module, expected_changes, tmp_path, monkeypatch, request
):
    def compute_keys():
        jobs = [Job(fit_detector, Borrowed(MAHALANOBIS)), Job(adc.make_detector, "spc"), Job(fit_detector, Borrowed())]
        jobs.append(Job(fit_detector, Borrowed("ad_companion.studies.arena.methods.make_methods")))  # reaches spc.py
        return [job.key for job in jobs]

    original_keys = compute_keys()
    package = copy_package(tmp_path / "copy")
    with (package / module).open("a") as file:
        file.write("\nEDITED = True\n")
    monkeypatch.setattr("ad_companion.core.code_digests.files", lambda _: package)
    clear_digest_caches()
    request.addfinalizer(clear_digest_caches)
    assert [old != new for old, new in zip(original_keys, compute_keys(), strict=True)] == expected_changes


@pytest.mark.parametrize(
    ("dotted_path", "is_cacheable"),
    [
        (MAHALANOBIS, True),
        ("ad_companion.studies.arena.mahalanobis:Mahalanobis", True),
        ("pyod.models.knn.KNN", True),
        ("my_models.Forest", False),
        ("my_models:Forest", False),
    ],
)
def test_dotted_path_to_unversioned_code_bypasses_the_cache(dotted_path, is_cacheable):
    assert (Job(fit_detector, Borrowed(dotted_path), make_sensor_readings(100)).key is not None) == is_cacheable


def test_column_name_with_a_dot_is_not_a_dotted_path():
    assert Job(fit_detector, FADS(cycles=adc.CycleRule("pump.flow", 1)), make_sensor_readings(100)).key is not None


@pytest.mark.parametrize("library", ["pyod", "llvmlite", "pint"])
def test_library_upgrade_changes_the_key(library, monkeypatch, request):
    original_key = Job(fit_detector, Borrowed(), make_sensor_readings(100)).key
    monkeypatch.setattr(
        "ad_companion.studies.execution.jobs.version", lambda name: "999" if name == library else version(name)
    )
    get_library_versions.cache_clear()
    request.addfinalizer(get_library_versions.cache_clear)
    assert Job(fit_detector, Borrowed(), make_sensor_readings(100)).key != original_key


def test_key_covers_every_library_that_a_detector_or_a_metric_imports():
    root = PACKAGE_DIRECTORY.parent
    layers = ("alarms", "detectors", "monitoring", "evaluation")
    paths = [path for layer in layers for path in (PACKAGE_DIRECTORY / layer).rglob("*.py")]
    modules = [".".join(path.relative_to(root).with_suffix("").parts) for path in paths]
    imported = set()
    for module in set().union(*map(compute_code_digests, modules)):
        source = root.joinpath(*module.split(".")).with_suffix(".py").read_text()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    file_libraries = {"fsspec", "pooch", "python_calamine", "safetensors"}  # hashed by value
    execution_libraries = {"filelock", "joblib", "psutil", "threadpoolctl", "tqdm", "triton"}  # torch pins triton
    third_party = imported - sys.stdlib_module_names - {"ad_companion"}
    assert third_party - file_libraries - execution_libraries - {"chronos"} <= set(LIBRARIES)


def test_key_covers_the_libraries_of_a_pretrained_model_and_a_local_one_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("ad_companion.detectors.baselines.pretrained._check_extra", lambda: None)
    readings, keys = make_sensor_readings(100), set()
    get_library_versions()  # cached before `version` is replaced
    for release in ("1.0", "1.0", "2.0"):
        monkeypatch.setattr("ad_companion.studies.execution.jobs.version", lambda name, release=release: release)
        keys.add(Job(fit_detector, adc.make_detector("chronos_bolt"), readings).key)
    assert len(keys) == 2 and None not in keys
    assert Job(fit_detector, adc.make_detector("chronos_bolt", checkpoint=str(tmp_path)), readings).key is None


def test_key_includes_settings_only_if_the_job_can_read_them(tmp_path, monkeypatch):
    def compute_max_gaps():
        jobs = [Job(adc.make_detector, "fads"), Job(fit_detector, FADS(), make_sensor_readings(100))]
        return [detector.max_gap for detector in run_jobs(jobs, workers=1)]

    assert compute_max_gaps() == [FADS().max_gap] * 2
    (tmp_path / "overrides.ini").write_text("[detector.fads]\nmax_gap = 77")
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(tmp_path / "overrides.ini"))
    assert compute_max_gaps() == [77, FADS().max_gap]
    assert len(list(get_cache_directory().glob("fit_detector-*.pickle"))) == 1


def test_cpu_result_is_not_returned_on_a_machine_with_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    automatic = Job(fit_detector, adc.make_detector("usad", "smoke"), make_sensor_readings(300))
    dependent = Job(fit_detector, automatic, make_sensor_readings(300, seed=1))
    pinned = Job(fit_detector, adc.make_detector("usad", "smoke", device="cpu"), make_sensor_readings(300))
    without_device = Job(fit_detector, FADS(), make_sensor_readings(300))
    run_jobs([automatic, dependent, pinned, without_device], workers=1)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv(PLAN_VARIABLE, str(tmp_path / "plan.jsonl"))  # a cache miss now raises CacheMissError
    assert len(run_jobs([pinned, without_device])) == 2
    for job in (automatic, dependent):
        with pytest.raises(CacheMissError):
            run_jobs([job])


def test_job_size_and_time_estimate_match_a_hand_calculation():
    frame = make_sensor_readings(1000, 4)
    detector = adc.make_detector("gdn", window=10, hidden=8, epochs=5, epoch_windows=200)
    training_job = Job(fit_detector, detector, frame)
    assert estimate_job_size(training_job) == ("fit_detector GDN", 4000 * 10 * 8 * (1 + 5 * 200 / 1000))
    assert estimate_job_size(Job(fit_detector, training_job, frame[:100])) == ("fit_detector GDN", 400 * 10 * 8)
    job_times = pd.DataFrame({"kind": ["fit_detector USAD"], "work": [100.0], "seconds": [3.0]})
    assert estimate_seconds("fit_detector GDN", 200, job_times) == 6


def test_committed_job_times_name_existing_functions_and_classes():
    def find_definitions(directory, node_type):
        trees = [ast.parse(path.read_text(encoding="utf-8")) for path in directory.rglob("*.py")]
        return {node.name for tree in trees for node in ast.walk(tree) if isinstance(node, node_type)}

    kinds = load_job_times()["kind"].str.partition(" ")
    assert set(kinds[0]) - find_definitions(PACKAGE_DIRECTORY, ast.FunctionDef) == set()
    assert set(kinds[2]) - find_definitions(PACKAGE_DIRECTORY, ast.ClassDef) == {""}  # "" for a job without a detector
