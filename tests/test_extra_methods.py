"""A user's detector reaches the kernels, the job workers and the cluster of `reproduce`."""

import os
import subprocess
import sys

import nbformat
import pytest
from test_cluster import start_cluster

from ad_companion.studies.reporting.results import read_log

USER_MODULE = """
from ad_companion.detectors.baselines.spc import SPC
from my_helpers import get_name

class MyChart(SPC):
    def describe(self):
        return get_name()
"""
NOTEBOOK_CELLS = [
    'dataset = ""\nprofile = ""\nseed = 0\nout = ""\nextra_methods = []\nexport_formats = []',
    """
import pandas as pd
from ad_companion.studies.execution.jobs import Job, fit_detector
from ad_companion.studies.reporting.results import Run

run = Run("sads_fads", "1_test", dataset, profile, seed, out, extra_methods, export_formats)
detectors = run.make_extra_detectors(seed)
train = run.dataset.cases[0].train
fits = run.run_jobs([Job(fit_detector, detector, train) for detector in detectors.values()])
table = pd.DataFrame({"name": [fit.describe() for fit in fits]}, pd.Index(list(detectors), name="method"))
run.save_table("table_99", table, "")
run.finish()
""",
]
SCRIPT = """
import sys
from pathlib import Path

import ad_companion as adc
from ad_companion.detectors.baselines.spc import SPC
from ad_companion.studies.execution import runner

class ScriptChart(SPC):
    def describe(self):
        return "from the script"

adc.register_detector("mine", ScriptChart)
runner.get_resource_path = Path.cwd().joinpath
options = {"methods": ["my_models.MyChart", "mine"], "export": ["tex"], "scheduler": sys.argv[1]}
sys.exit("\\n".join(map(str, runner.reproduce(["sads_fads"], profile="smoke", out="out", **options))) or 0)
"""


def check_reproduce(working_directory, scheduler=""):
    (working_directory / "my_models.py").write_text(USER_MODULE)
    (working_directory / "my_helpers.py").write_text("def get_name():\n    return 'from the module'")
    (working_directory / "overrides.ini").write_text("[run.smoke]\nworkers = 2")
    cells = [nbformat.v4.new_code_cell(source) for source in NOTEBOOK_CELLS]
    cells[0].metadata["tags"] = ["parameters"]
    kernelspec = {"name": "python3", "display_name": "python3", "language": "python"}
    paper_directory = working_directory / "nbs" / "papers" / "sads_fads"
    paper_directory.mkdir(parents=True)
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})
    nbformat.write(notebook, paper_directory / "1_test.ipynb")

    environment = os.environ | {"AD_COMPANION_SETTINGS": str(working_directory / "overrides.ini")}
    command = [sys.executable, "-P", "-c", SCRIPT, scheduler]  # like a console script, -P omits the working directory
    subprocess.run(command, cwd=working_directory, env=environment, check=True)

    output_directory = working_directory / "out" / "sads_fads" / "sim-ro"
    assert "MyChart & from the module \\\\\nmine & from the script" in (output_directory / "table_99.tex").read_text()
    entry = read_log(output_directory)["1_test"]
    assert entry["methods"] == {"MyChart": "my_models.MyChart", "mine": "mine"}
    assert entry["export"] == ["tex"]


def test_module_in_the_working_directory_and_registered_class_run_in_local_workers(tmp_path):
    check_reproduce(tmp_path)


@pytest.mark.slow
def test_cluster_needs_no_copy_of_the_module(tmp_path):
    with start_cluster(tmp_path / "worker", worker_count=1) as (client, _):
        check_reproduce(tmp_path, client.scheduler.address)
