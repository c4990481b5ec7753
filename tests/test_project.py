"""The committed results, and the package's lazy imports."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ad_companion as adc
from ad_companion.core.settings import get_settings
from ad_companion.studies.reporting.scorecard import build_scorecard, format_scorecard

ROOT = Path(__file__).parent.parent
LARGE_LIBRARIES = {"torch", "pandas", "sklearn", "matplotlib"}


def list_loaded_modules(code):
    """Run `code` in a new interpreter, and return the names in its `sys.modules`."""
    script = f"{code}\nimport sys\nprint(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stderr.split()
    )


def test_import_and_list_detectors_load_no_large_library():
    loaded_modules = list_loaded_modules("import ad_companion.app.cli, ad_companion as adc; adc.list_detectors()")
    assert "ad_companion.detectors.registry" in loaded_modules
    assert not LARGE_LIBRARIES & loaded_modules


@pytest.mark.parametrize(("arguments", "loads_pydantic"), [(["--help"], False), (["detect", "--help"], True)])
def test_help_loads_no_large_library(arguments, loads_pydantic):
    loaded_modules = list_loaded_modules(f"from ad_companion.app.cli import main; main({arguments})")
    assert not (LARGE_LIBRARIES | {"numpy"}) & loaded_modules
    assert ("pydantic" in loaded_modules) == loads_pydantic


def test_committed_scorecard_matches_the_committed_tables_and_explains_each_difference():
    scorecard = build_scorecard(ROOT / "figures")
    committed = pd.read_csv(ROOT / "figures" / "scorecard.csv")
    assert list(scorecard["verdict"]) == list(committed["verdict"])
    for row in scorecard.query("verdict == 'not-run'").itertuples():
        only_on = get_settings(row.paper, "standard").get("only_on", {})
        assert row.dataset not in only_on.get(Path(row.notebook).stem, [row.dataset]), row
    markdown = format_scorecard(scorecard)
    committed_markdown = (ROOT / "figures" / "SCORECARD.md").read_text(encoding="utf-8")
    assert markdown == committed_markdown, "Run `ad-companion stale figures --mark`."
    assert "The cause is not known" not in markdown


@pytest.mark.parametrize(("directory", "profile"), [("figures", "standard"), ("figures/paper_profile", "paper")])
def test_every_committed_result_loads_and_has_no_sensor_readings(directory, profile):
    log_paths = list(ROOT.glob(f"{directory}/*/*/run.json"))
    assert log_paths
    for log_path in log_paths:
        paper, dataset, _ = log_path.parts[-3:]
        entries = json.loads(log_path.read_text(encoding="utf-8")).values()
        for name in [item["item"] for entry in entries for item in entry["items"] if "item" in item]:
            table = adc.load_result(paper, name, dataset, ROOT / directory)
            assert table.attrs["profile"] == profile
            assert "reading" not in table.columns, f"{log_path.parent / name}.csv"
