import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import ad_companion as adc
from ad_companion.evaluation.contract import make_sensor_readings as make_sensor_readings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def load_real_dataset(name):
    """Load the dataset `name` from AD_COMPANION_DATA, or skip the test if it is not there."""
    data_directory = Path(os.environ.get("AD_COMPANION_DATA", "absent"))
    if not (data_directory / name.partition("-")[0]).is_dir():
        pytest.skip(f"AD_COMPANION_DATA has no {name}")
    return adc.load_dataset(name)


@pytest.fixture
def unrounded_batadal(monkeypatch):
    """Load BATADAL's training file as it is published, which is how the independent reference values were measured."""
    monkeypatch.setattr("ad_companion.data.datasets.public_formats.BATADAL_DECIMALS", 12)


@pytest.fixture
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("there is no Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("AD_COMPANION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AD_COMPANION_DOWNLOADS", str(tmp_path / "downloads"))
    monkeypatch.delenv("AD_COMPANION_SETTINGS", raising=False)
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))  # this environment's kernelspec
