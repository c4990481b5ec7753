"""Which changes make a stored result stale, and how it is marked."""

import json
import shutil

import pandas as pd
import pytest

from ad_companion.app.cli import main
from ad_companion.core.settings import get_resource_path
from ad_companion.studies.reporting import staleness
from ad_companion.studies.reporting.results import ALL_DATASETS, Run
from ad_companion.studies.reporting.scorecard import find_stale_notebooks


def compute_digest():
    return staleness.compute_notebook_digest("sads_fads", "2_detection", "sim-ro", "smoke")


def override_settings(text, tmp_path, monkeypatch):
    (tmp_path / "settings.ini").write_text(text)
    monkeypatch.setenv("AD_COMPANION_SETTINGS", str(tmp_path / "settings.ini"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[detector.sads.smoke]\nepochs = 3", True),
        ("[sads_fads.smoke]\ninjection_windows = 5", True),
        ("[run.smoke]\nseeds = 2", True),
        ("[detector.sads.quick]\nepochs = 3", False),
        ("[run.smoke]\nworkers = 7", False),
        ("[latad.smoke]\nextensions = []", False),
    ],
)
def test_digest_depends_on_the_settings_that_can_change_a_result(text, expected, tmp_path, monkeypatch):
    digest = compute_digest()
    override_settings(text, tmp_path, monkeypatch)
    assert (compute_digest() != digest) == expected


@pytest.mark.parametrize(
    ("cell_type", "source", "expected"), [("code", "x = 1", True), ("code", "# x", False), ("markdown", "x", False)]
)
def test_digest_depends_on_code_and_not_on_prose(cell_type, source, expected, tmp_path, monkeypatch):
    digest = compute_digest()
    for name in ("data", "nbs/papers/sads_fads"):
        shutil.copytree(get_resource_path(name), tmp_path / name)
    path = tmp_path / "nbs/papers/sads_fads/2_detection.ipynb"
    notebook = json.loads(path.read_text("utf-8"))
    notebook["cells"].append({"cell_type": cell_type, "source": source})
    path.write_text(json.dumps(notebook))
    monkeypatch.setattr(staleness, "get_resource_path", tmp_path.joinpath)
    assert (compute_digest() != digest) == expected


@pytest.mark.parametrize(
    ("paper", "notebook", "changed_module", "expected"),
    [
        ("sads_fads", "2_detection", "sads_fads.network", True),
        ("arena", "7_showcase", "app.detection", True),
        ("sads_fads", "2_detection", "app.detection", False),
        ("nstnet", "4_comparison", "arena.methods", False),
    ],
)
def test_digest_depends_on_the_modules_that_a_notebook_reaches(paper, notebook, changed_module, expected, monkeypatch):
    digest = staleness.compute_notebook_digest(paper, notebook, "sim-ro", "smoke")
    compute_code_digests = staleness.compute_code_digests

    def change_module(module):
        digests = compute_code_digests(module)
        return {name: "" if name.endswith(changed_module) else value for name, value in digests.items()}

    monkeypatch.setattr(staleness, "compute_code_digests", change_module)
    assert (staleness.compute_notebook_digest(paper, notebook, "sim-ro", "smoke") != digest) == expected


def test_stale_result_is_listed_and_marked(tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    run = Run("sads_fads", "2_detection", "sim-ro", "smoke", 0, out)
    run.save_table("table_07", pd.DataFrame({"R2": {"ConcentrateFlow": 0.5}}).rename_axis("output"), "")
    run.finish()
    Run("sads_fads", "8_fast_data", ALL_DATASETS, "quick", 0, out).finish()
    assert not main(["stale", str(out), "--mark"])
    assert capsys.readouterr().out == ""
    assert "stale" not in (out / "SCORECARD.md").read_text("utf-8")

    override_settings("[detector.sads.smoke]\nepochs = 3", tmp_path, monkeypatch)
    assert not main(["stale", str(out), "--mark"])
    assert "sads_fads --dataset sim-ro --only 2_detection\n" in capsys.readouterr().out
    assert "Table 7 (stale)" in (out / "SCORECARD.md").read_text("utf-8")
    assert "Stale" in (run.output_directory / "README.md").read_text("utf-8")
    assert find_stale_notebooks(out / "sads_fads" / ALL_DATASETS) == ["8_fast_data"]
