"""`ad-companion reproduce`, end to end."""

import json
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from conftest import load_real_dataset, make_sensor_readings

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.studies.execution import runner
from ad_companion.studies.execution.dry_run import list_notebook_jobs
from ad_companion.studies.execution.estimates import get_cache_directory
from ad_companion.studies.execution.kernels import KernelPool
from ad_companion.studies.reporting.published import load_published_results

EXECUTABLE = Path(sys.executable).with_name("ad-companion")
PARAMETERS_CELL = 'dataset = "sim-ro"\nprofile = "quick"\nseed = 0\nout = ""\nverbose = False'


def write_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in (PARAMETERS_CELL, *sources)]
    cells[0].metadata["tags"] = ["parameters"]
    kernelspec = {"name": "python3", "display_name": "python3", "language": "python"}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), path)
    return path


def read_log_entry(output_directory, notebook):
    return json.loads((output_directory / "sads_fads" / "sim-ro" / "run.json").read_text())[notebook]


def test_failed_notebook_is_reported_with_its_cell_and_the_others_still_run(tmp_path, monkeypatch, capsys):
    paper_directory = tmp_path / "nbs" / "papers" / "sads_fads"
    write_notebook(paper_directory / "1_raises.ipynb", "divisor = 0", "10 / divisor")
    write_notebook(paper_directory / "2_exits.ipynb", "import os\nos._exit(1)")
    write_notebook(paper_directory / "3_succeeds.ipynb", "open(out + '/ran', 'w').write(f'{profile} {seed}')")
    monkeypatch.setattr(runner, "get_resource_path", tmp_path.joinpath)
    assert main(["reproduce", "sads_fads", "--profile", "smoke", "--seed", "7", "--out", str(tmp_path / "out")]) == 1
    stderr = capsys.readouterr().err
    assert "1_raises.ipynb failed in cell [4] (10 / divisor)" in stderr
    assert "ZeroDivisionError" in stderr
    assert "2_exits.ipynb failed because its kernel died" in stderr
    assert (tmp_path / "out" / "ran").read_text() == "smoke 7"
    assert set(pd.read_csv(tmp_path / "out" / "scorecard.csv")["verdict"]) == {"not-run"}


def test_kernel_is_reused_with_an_empty_namespace_unless_its_notebook_failed(tmp_path):
    sources = ["flow = 1", "flow", "flow = 2"]
    outcomes = []
    with closing(KernelPool()) as kernels:
        for source in sources:
            notebook = write_notebook(tmp_path / "a.ipynb", "import os\nprint(os.getpid())", source)
            failure = runner.execute_notebook(notebook, {"seed": 1}, tmp_path / "executed.ipynb", kernels)
            cells = nbformat.read(tmp_path / "executed.ipynb", 4).cells
            process_id = next(int(cell.outputs[0].text) for cell in cells if "getpid" in cell.source)
            outcomes.append((failure, process_id))
    failures, process_ids = zip(*outcomes, strict=True)
    assert failures[0] is failures[2] is None
    assert failures[1].reason.startswith("in cell [4] (flow)\n  NameError")
    assert process_ids[0] == process_ids[1] != process_ids[2]
    assert not any(map(psutil.pid_exists, process_ids))


def test_kernel_gets_the_thread_limit_unless_the_environment_sets_one(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "5")
    source = "from os import environ\nassert (environ['OMP_NUM_THREADS'], environ['MKL_NUM_THREADS']) == ('3', '5')"
    notebook = write_notebook(tmp_path / "a.ipynb", source)
    with closing(KernelPool(thread_limit=3)) as kernels:
        assert runner.execute_notebook(notebook, {}, tmp_path / "executed.ipynb", kernels) is None


def test_kernel_gets_the_allocator_settings_unless_the_environment_sets_one(tmp_path, monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    source = (
        "from os import environ\n"
        "assert (environ['MALLOC_TRIM_THRESHOLD_'], environ['MALLOC_MMAP_THRESHOLD_']) == ('1073741824', '65536')"
    )
    notebook = write_notebook(tmp_path / "a.ipynb", source)
    assert runner.execute_notebook(notebook, {}, tmp_path / "executed.ipynb") is None


@pytest.mark.parametrize(("parameters", "message"), [({"sede": 1}, "no parameter"), ({"verbose": "false"}, "bool")])
def test_invalid_notebook_parameter_raises(tmp_path, parameters, message):
    with pytest.raises(ValueError, match=message):
        runner.execute_notebook(write_notebook(tmp_path / "a.ipynb"), parameters, tmp_path / "b.ipynb")


@pytest.mark.parametrize("arguments", ["sads", "--profile fast", "--dataset rho", "--only table_99", "--seed=-1"])
def test_invalid_argument_fails_before_any_output(tmp_path, capsys, arguments):
    assert main(["reproduce", *arguments.split(), "--out", str(tmp_path / "out")]) == 1
    invalid_value = arguments.replace("=", " ").split()[-1]
    assert invalid_value in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("paper", "table_numbers", "figure_numbers"),
    [
        ("sads_fads", [2, 3, *range(5, 13)], range(7, 26)),
        ("nstnet", [*range(2, 11), "a2", "a4", "a5", "a6"], [3, 4, 5, 6, "a1"]),
        ("latad", [2, 3, 4, 5, "a1"], [1]),
        ("dtsmixnet", range(2, 7), [1, *range(3, 8)]),
    ],
)
def test_every_table_and_figure_has_one_notebook_with_the_four_parameters(paper, table_numbers, figure_numbers):
    items = [f"table_{number:0>2}" for number in table_numbers] + [f"figure_{number:0>2}" for number in figure_numbers]
    assert all(len(runner.find_paper_notebooks(paper, [item])) == 1 for item in items)
    for notebook in runner.find_paper_notebooks(paper):
        runner.check_parameters(notebook, {"dataset": "", "profile": "", "seed": 1, "out": ""})


def test_killed_run_resumes_and_leaves_no_partial_file(tmp_path):
    output_directory = tmp_path / "out"
    options = ["--profile", "smoke", "--only", "table_05", "--seed", "3", "--out", output_directory]
    command = [EXECUTABLE, "reproduce", "sads_fads", *options]
    process = psutil.Popen(command)
    while len(list(get_cache_directory().glob("fit_detector-*.pickle"))) < 3:
        assert process.poll() is None
        time.sleep(0.05)
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()

    modification_times = {path: path.stat().st_mtime_ns for path in get_cache_directory().glob("*.pickle")}
    assert all(pickle.loads(path.read_bytes()) is not None for path in modification_times)
    assert not read_log_entry(output_directory, "2_detection")["finished"]

    subprocess.run(command, check=True)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert len(list(get_cache_directory().glob("*.pickle"))) > len(modification_times)
    assert not list(output_directory.rglob("*.part"))
    entry = read_log_entry(output_directory, "2_detection")
    assert entry["finished"]
    assert entry["seeds"] == [3]
    assert {"commit", "versions", "data_hashes", "hardware"} <= set(entry)
    assert adc.load_result("sads_fads", "table_05", "sim-ro", output_directory).attrs["profile"] == "smoke"


def test_papermill_command_applies_its_parameters(tmp_path):
    (notebook,) = runner.find_paper_notebooks("sads_fads", ["8_fast_data"])
    options = ["-p", "profile", "smoke", "-p", "seed", "5", "-p", "out", tmp_path]
    subprocess.run([EXECUTABLE.with_name("papermill"), notebook, tmp_path / "executed.ipynb", *options], check=True)
    entry = read_log_entry(tmp_path, "8_fast_data")
    assert entry["profile"] == "smoke"
    assert entry["seeds"] == [5]


@pytest.mark.parametrize(
    "papers",
    [["sads_fads"], pytest.param(["sads_fads", "nstnet", "latad", "dtsmixnet", "arena"], marks=pytest.mark.slow)],
    ids=["one", "all"],
)
def test_papers_run_on_a_file_without_roles_and_escape_its_column_names(papers, tmp_path):
    frame = make_sensor_readings(900, 3).set_axis(["=SUM(A1)", "<script>", "cost $a_$ | b"], axis=1).assign(idle=0.0)
    frame.iloc[300:320, 1] = None
    frame.drop(frame.index[500:540]).to_csv(tmp_path / "my plant.csv")
    (tmp_path / "my plant.toml").write_text('records.main.files = ["my plant.csv"]')
    output_directory = tmp_path / "out"
    options = ["--dataset", tmp_path / "my plant.toml", "--profile", "smoke", "--out", output_directory]
    subprocess.run([EXECUTABLE, "reproduce", *papers, *options], check=True)

    for paper in papers:
        assert "<script>" not in (output_directory / paper / "my plant" / "README.md").read_text()
    assert "'=SUM(A1)" in set(pd.read_csv(output_directory / "sads_fads" / "my plant" / "table_05.csv")["output"])
    assert "=SUM(A1)" in adc.load_result("sads_fads", "table_05", "my plant", output_directory).loc["leak-free"].index
    for (paper, item), scorecard_rows in pd.read_csv(output_directory / "scorecard.csv").groupby(["paper", "item"]):
        claim = next(claim for claim in load_published_results(paper).claims if claim.item == item)
        if not claim.any_data:
            assert set(scorecard_rows["verdict"]) <= {"other-data", "not-run"}


def test_only_on_restricts_a_notebook_unless_datasets_are_given(tmp_path, monkeypatch):
    for name in ("1_unrestricted", "2_restricted"):
        write_notebook(tmp_path / "nbs" / "papers" / "nstnet" / f"{name}.ipynb")
    (tmp_path / "overrides.ini").write_text('[nstnet.smoke]\nonly_on = {"2_restricted": ["heathack"]}')
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(tmp_path / "overrides.ini"))
    monkeypatch.setattr(runner, "get_resource_path", tmp_path.joinpath)
    executed_notebooks = []
    monkeypatch.setattr(runner, "_run_task", lambda task, kernels: executed_notebooks.append(task.notebook.stem))
    for datasets in ([], ["sim-site"]):
        runner.reproduce(["nstnet"], datasets, "smoke", out=tmp_path / "out")
    assert sorted(executed_notebooks) == ["1_unrestricted", "1_unrestricted", "2_restricted"]


def test_flags_in_the_published_files_are_reproduced(tmp_path):
    load_real_dataset("ro")
    assert not runner.reproduce(["sads_fads"], ["ro"], "smoke", ["7_paper_and_files"], tmp_path)
    assert not adc.load_result("sads_fads", "check_flags", "ro", tmp_path)["rows that disagree"].any()


@pytest.fixture(params=["JUPYTER_PATH", "JUPYTER_DATA_DIR"])
def interpreter_notebook(request, tmp_path, monkeypatch):
    """A notebook that writes its `sys.prefix` to `interpreter.txt`, and a user `python3` kernelspec that fails."""
    kernelspec_path = tmp_path / "jupyter" / "kernels" / "python3" / "kernel.json"
    kernelspec_path.parent.mkdir(parents=True)
    command = [sys.executable, "-c", "raise SystemExit('wrong kernel')"]
    kernelspec_path.write_text(json.dumps({"argv": command, "display_name": "failing", "language": "python"}))
    monkeypatch.delenv("JUPYTER_PATH")
    monkeypatch.setenv(request.param, str(tmp_path / "jupyter"))
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "0")  # the default in an environment that another user owns
    source = f"import pathlib, sys\npathlib.Path({str(tmp_path / 'interpreter.txt')!r}).write_text(sys.prefix)"
    return write_notebook(tmp_path / "nbs" / "interpreter.ipynb", source)


def test_runner_ignores_a_user_kernelspec(interpreter_notebook, tmp_path):
    assert runner.execute_notebook(interpreter_notebook, {}, tmp_path / "executed.ipynb") is None
    assert (tmp_path / "interpreter.txt").read_text() == sys.prefix


def test_dry_run_ignores_a_user_kernelspec(interpreter_notebook, tmp_path):
    assert list_notebook_jobs(runner.NotebookTask(interpreter_notebook, "sim-ro", {"seed": 1}), tmp_path).empty
    assert (tmp_path / "interpreter.txt").read_text() == sys.prefix


def test_make_outputs_ignores_a_user_kernelspec(interpreter_notebook, tmp_path):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(Path(__file__).parent.parent / name, tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    subprocess.run(["make", "-o", ".venv/.dev", "outputs", f"NBS={interpreter_notebook}"], cwd=tmp_path, check=True)
    assert Path((tmp_path / "interpreter.txt").read_text()).samefile(sys.prefix)
