"""Jobs on a Dask cluster that the tests start on loopback, runs that share a cache, and the dry run."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
from conftest import make_sensor_readings
from dask_jobqueue.slurm import SLURMJob
from distributed import Client, LocalCluster

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.detectors.adapter import Borrowed
from ad_companion.detectors.sads_fads.fads import FADS
from ad_companion.studies.execution.dry_run import list_jobs
from ad_companion.studies.execution.estimates import get_cache_directory
from ad_companion.studies.execution.executors import SCHEDULER_VARIABLE, run_jobs
from ad_companion.studies.execution.jobs import Job, fit_detector, get_library_versions

ROOT = Path(__file__).parent.parent
EXECUTABLE = Path(sys.executable).with_name("ad-companion")
REPRODUCE_TABLE_5 = ["reproduce", "sads_fads", "--profile", "smoke", "--only", "table_05"]


@contextmanager
def start_cluster(working_directory, worker_count=2, thread_count=1):
    """Start workers without the client's cache or data. They import any copy of the package in `working_directory`."""
    working_directory.mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AD_COMPANION")}
    environment["OMP_NUM_THREADS"] = "2"
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", processes=True) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--nthreads", str(thread_count), "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        processes = [subprocess.Popen(command, cwd=working_directory, env=environment) for _ in range(worker_count)]
        try:
            client.wait_for_workers(worker_count, timeout=120)
            yield client, {process.pid: process for process in processes}
        finally:
            for process in processes:
                process.kill()
                process.wait()


def read_tables(output_directory):
    return {path.name: path.read_text() for path in output_directory.glob("*/*/*.csv")}


def count_cached_jobs(cache_directory=None):
    return len(list((cache_directory or get_cache_directory()).glob("*.pickle")))


class LocalRun(NamedTuple):
    tables: dict[str, str]
    cache_directory: Path
    job_count: int


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    """The results of a run without a cluster."""
    directory = tmp_path_factory.mktemp("local")
    cache_directory = directory / "cache"
    environment = os.environ | {"AD_COMPANION_CACHE": str(cache_directory)}
    subprocess.run([EXECUTABLE, *REPRODUCE_TABLE_5, "--out", directory / "out"], check=True, env=environment)
    tables = read_tables(directory / "out")
    assert "table_05.csv" in tables
    return LocalRun(tables, cache_directory, count_cached_jobs(cache_directory))


def test_cluster_reproduces_the_local_tables_after_a_busy_worker_is_killed(local_run, tmp_path):
    with start_cluster(tmp_path / "workers") as (client, workers_by_pid):
        pids_by_address = client.run(os.getpid)
        options = ["--out", tmp_path / "out", "--scheduler", client.scheduler.address]
        process = subprocess.Popen([EXECUTABLE, *REPRODUCE_TABLE_5, *options])
        busy_addresses = []
        while not busy_addresses or count_cached_jobs() < local_run.job_count // 4:
            assert process.poll() is None
            time.sleep(0.02)
            busy_addresses = [address for address, tasks in client.processing().items() if tasks]
        workers_by_pid[pids_by_address[busy_addresses[0]]].kill()
        assert count_cached_jobs() < local_run.job_count
        assert process.wait() == 0
    assert read_tables(tmp_path / "out") == local_run.tables
    assert not list((tmp_path / "workers").iterdir())


def test_concurrent_runs_compute_each_job_once_and_leave_a_valid_cache(local_run, tmp_path):
    processes = [subprocess.Popen([EXECUTABLE, *REPRODUCE_TABLE_5, "--out", tmp_path / name]) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_tables(tmp_path / "a") == read_tables(tmp_path / "b") == local_run.tables
    assert all(pickle.loads(path.read_bytes()) is not None for path in get_cache_directory().glob("*.pickle"))
    recorded_times = (get_cache_directory() / "times.csv").read_text().splitlines()
    assert len(recorded_times) == count_cached_jobs() == local_run.job_count


def test_multithreaded_worker_is_reproducible_and_runs_local_classes(tmp_path, monkeypatch):
    class CustomFADS(FADS):
        pass

    jobs = [Job(fit_detector, adc.make_detector("gdn", "smoke", seed), make_sensor_readings(400)) for seed in range(4)]
    expected = [detector.threshold_ for detector in run_jobs(jobs, workers=1)]
    shutil.rmtree(get_cache_directory())
    with start_cluster(tmp_path / "workers", worker_count=1, thread_count=4) as (client, _):
        monkeypatch.setenv(SCHEDULER_VARIABLE, client.scheduler.address)
        assert [detector.threshold_ for detector in run_jobs(jobs)] == expected
        assert isinstance(run_jobs([Job(fit_detector, CustomFADS(), make_sensor_readings(100))])[0], CustomFADS)
        with pytest.raises(ValueError, match="needs 20 rows"):
            run_jobs([Job(fit_detector, FADS(), make_sensor_readings(row_count)) for row_count in (5, 100)])
    assert count_cached_jobs() == 6  # includes the local class, and the job that was submitted with the failed one


def test_worker_with_different_code_raises_and_caches_nothing(tmp_path, monkeypatch):
    package = shutil.copytree(Path(adc.__file__).parent, tmp_path / "workers" / "ad_companion")
    with (package / "alarms" / "static.py").open("a") as file:
        file.write("\nEDITED = True\n")
    with start_cluster(package.parent, worker_count=1) as (client, _):
        monkeypatch.setenv(SCHEDULER_VARIABLE, client.scheduler.address)
        with pytest.raises(RuntimeError, match=r"another version of ad_companion\.alarms\.static"):
            run_jobs([Job(fit_detector, FADS(), make_sensor_readings(100))])
    assert count_cached_jobs() == 0


def test_invalid_scheduler_address_fails_before_any_output(tmp_path, capsys):
    assert main([*REPRODUCE_TABLE_5, "--out", str(tmp_path / "out"), "--scheduler", "invalid://127.0.0.1"]) == 1
    assert "Cannot connect to a Dask scheduler at invalid" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_dry_run_counts_the_jobs_of_a_real_run_and_writes_nothing(local_run, tmp_path, monkeypatch, capsys):
    assert main([*REPRODUCE_TABLE_5, "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    listed_count = int(re.search(r"(\d+) jobs, of which 0 cached", capsys.readouterr().out)[1])
    assert 0.8 * local_run.job_count <= listed_count <= local_run.job_count
    assert not get_cache_directory().exists()
    assert not (tmp_path / "out").exists()

    monkeypatch.setenv("AD_COMPANION_CACHE", str(local_run.cache_directory))
    jobs = list_jobs(["sads_fads"], profile="smoke", only=["table_05"])
    assert len(jobs) > 0
    assert jobs["cached"].all()
    assert jobs["seconds"].sum() == 0


def read_slurm_script():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "cluster.md").read_text("utf-8"), re.DOTALL)
    return code


def test_documented_slurm_script_requests_one_thread_per_process():
    namespace = {"__name__": "docs"}
    exec(read_slurm_script(), namespace)
    job_script = SLURMJob("tcp://127.0.0.1:8786", name="one", **namespace["WORKER"]).job_script()
    assert all(option in job_script for option in ["--nthreads 1", "--nworkers 16", "#SBATCH -p normal"])


# Submits one task, and leaves it pending for twenty intervals of the adaptive scaler.
MOCK_REPRODUCE = """
import sys, time
from distributed import Client
with Client(sys.argv[-1]) as client:
    future = client.submit(abs, -1)
    time.sleep(2)
    with open("commands.log", "a") as log:
        print("finished", file=log)
"""


def run_slurm_script(code, directory):
    """Run `code` against a mock queue that starts no job, and return the commands called before the run finished."""
    scripts = {
        "sbatch": '#!/bin/sh\necho sbatch >> commands.log\necho "Submitted batch job $$"',
        "scancel": "#!/bin/sh\necho scancel >> commands.log",
        "ad-companion": f"#!{sys.executable}{MOCK_REPRODUCE}",
    }
    for name, script in scripts.items():
        (directory / name).write_text(script)
        (directory / name).chmod(0o755)
    (loopback_interface,) = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(entry.address == "127.0.0.1" for entry in addresses)
    ]
    environment = os.environ | {
        "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        "DASK_DISTRIBUTED__ADAPTIVE__INTERVAL": "100ms",
        "DASK_JOBQUEUE__SLURM__SCHEDULER_OPTIONS": "{'dashboard_address': '127.0.0.1:0'}",
    }
    assert 'interface="ib0"' in code
    command = [sys.executable, "-c", code.replace("ib0", loopback_interface), "latad"]
    subprocess.run(command, cwd=directory, env=environment, check=True, timeout=120)
    commands = (directory / "commands.log").read_text().split()
    assert commands.count("scancel") == commands.count("sbatch")  # no job outlives the script
    return commands[: commands.index("finished")]


def test_documented_slurm_script_keeps_its_jobs_queued_until_the_run_finishes(tmp_path):
    assert run_slurm_script(read_slurm_script(), tmp_path) == ["sbatch"] * 8


def test_adaptive_scaling_cancels_queued_slurm_jobs_as_the_docs_warn(tmp_path):
    code = read_slurm_script().replace("scale(jobs=8)", "adapt(maximum_jobs=8)")
    assert "scancel" in run_slurm_script(code, tmp_path)


def test_cluster_uses_the_worker_device_type_and_the_client_settings(tmp_path, monkeypatch):
    def mock_gpu(compute_capability):
        import torch

        torch.cuda.is_available = lambda: compute_capability is not None
        torch.cuda.get_device_capability = lambda device: (compute_capability, 0)

    def make_job(seed):
        return Job(fit_detector, Borrowed("pyod.models.hbos.HBOS"), make_sensor_readings(100, seed=seed))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "overrides.ini").write_text("[detector.fads]\nmax_gap = 77")
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(tmp_path / "overrides.ini"))
    with start_cluster(tmp_path / "workers", worker_count=1) as (client, _):
        monkeypatch.setenv(SCHEDULER_VARIABLE, client.scheduler.address)
        assert run_jobs([Job(adc.make_detector, "fads")])[0].max_gap == 77

        client.run(mock_gpu, 9)
        run_jobs([make_job(0)])
        for compute_capability, device_type in (7, "cuda"), (None, "cpu"):
            client.run(mock_gpu, compute_capability)
            with pytest.raises(RuntimeError, match=f'"{device_type}" on this worker, .* has "cuda_bfloat16"'):
                run_jobs([make_job(1)])

        monkeypatch.setitem(get_library_versions(), "pyod", "999")
        with pytest.raises(RuntimeError, match="another version of pyod"):
            run_jobs([make_job(2)])
    device_types = [path.stem.rpartition("-")[2] for path in get_cache_directory().glob("fit_detector-*.pickle")]
    assert device_types == ["cuda_bfloat16"]


def test_worker_version_check_covers_a_model_named_by_dotted_path():
    job = Job(fit_detector, Borrowed("ad_companion.studies.arena.mahalanobis.Mahalanobis"), make_sensor_readings(100))
    assert "ad_companion.studies.arena.mahalanobis" in job.get_modules()
