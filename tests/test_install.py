"""Each installation method, into a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import make_sensor_readings

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def run_command(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AD_COMPANION", "PYTHON"))}
    subprocess.run(arguments, check=True, cwd=cwd, env=environment)


def install_with_pip(directory, requirement):
    run_command(sys.executable, "-m", "venv", "env", cwd=directory)
    run_command(directory / "env/bin/pip", "install", "-qc", ROOT / "constraints.txt", requirement, cwd=directory)


def install_wheel(directory):
    run_command(sys.executable, "-m", "build", "--outdir", directory, ROOT, cwd=directory)
    install_with_pip(directory, *directory.glob("*.whl"))


def install_from_git(directory):
    install_with_pip(directory, f"git+{ROOT.as_uri()}")


def install_with_conda(directory):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not on the PATH")
    run_command("git", "clone", "-q", ROOT, "clone", cwd=directory)
    run_command("micromamba", "create", "-qyp", directory / "env", "-f", "environment.yml", cwd=directory / "clone")


@pytest.mark.parametrize("install", [install_wheel, install_from_git, install_with_conda])
def test_commands_run_with_only_the_package_installed(install, tmp_path):
    install(tmp_path)
    command = tmp_path / "env/bin/ad-companion"
    python = tmp_path / "env/bin/python"
    run_command(command, "reproduce", "sads_fads", cwd=tmp_path)
    assert (tmp_path / "runs/quick/sads_fads/sim-ro/figure_25.png").is_file()
    make_sensor_readings().rename_axis("time").to_csv(tmp_path / "plant.csv")
    run_command(command, "detect", "plant.csv", cwd=tmp_path)
    assert (tmp_path / "anomalies/report.html").is_file()
    code = "import ad_companion as adc; assert len(adc.load_result('sads_fads', 'table_05', 'ro')) == 8"
    run_command(python, "-c", code, cwd=tmp_path)
    run_command(command, "notebooks", "book", cwd=tmp_path)
    run_command(python, "-m", "papermill", "02_evaluation.ipynb", "done.ipynb", cwd=tmp_path / "book/nbs/course")
    assert (tmp_path / "book/nbs/course/done.ipynb").read_text(encoding="utf-8").count("Right.") == 4
    shutil.rmtree(tmp_path / "env")
