"""Validation of site files, and the datasets that they describe."""

from datetime import timedelta

import numpy as np
import pytest
from conftest import load_real_dataset

import ad_companion as adc
from ad_companion.data.datasets.loading import list_datasets, load_site

PLAIN_CSV = "time,flow,level\n2024-03-01 00:00,1.5,10\n2024-03-01 01:00,,20\n2024-03-01 02:00,2.25,30\n"


def test_out_of_range_readings_are_masked_in_train_and_kept_in_raw(tmp_path):
    (tmp_path / "a.csv").write_text(PLAIN_CSV)
    (tmp_path / "site.toml").write_text("records.a = { files = ['a.csv'], train = 2 }\nvariables.level.low = 15")
    (case,) = adc.load_dataset(tmp_path / "site.toml").cases
    assert list(case.train["level"].isna()) == [True, False]
    assert list(case.raw["level"]) == [10, 20, 30]


@pytest.mark.parametrize(
    ("site_text", "message"),
    [
        ("[records.a]\nfile = ['a.csv']", r"records\.a\.file"),
        ("records.a.files = ['a.csv']\nvariables.flow.role = 'target'", r"variables\.flow\.role"),
        ("records.a.files = ['a.csv']\nvariables.flow = { low = 2, high = 1 }", "low must be below high"),
        ("records.a.files = ['a.csv']\nvariables.Flow = {}", "no column 'Flow'"),
        ("records.a.files = ['a.csv']\ncycles = { indicator = 'flow', jump = 1, lenght = 3 }", r"cycles\.lenght"),
        ("records.a.files = ['a.csv']\ncycles = { indicator = 'flow', jump = -1 }", r"cycles\.jump: .*greater than 0"),
        ("records.a = { files = ['a.csv'], train = 2030-01-01 }", "no test period"),
        ("records.a.files = ['a.csv']\nvariables.Flow.form = 'total'", "Did you mean 'flow'"),
        ("label = 'level'\nrecords.a.files = ['a.csv']", "label"),
        ("records.a.files = ['a.csv']\nvariables.flow.lower = 0", r"variables\.flow\.lower: .*Did you mean 'low'"),
        ("records.a.files = [", "not valid TOML"),
    ],
)
def test_invalid_site_file_raises_with_the_key(tmp_path, site_text, message):
    (tmp_path / "a.csv").write_text(PLAIN_CSV)
    (tmp_path / "site.toml").write_text(site_text)
    with pytest.raises(ValueError, match=message):
        adc.load_dataset(tmp_path / "site.toml")


def test_skab_has_its_published_split_and_no_label_among_the_readings():
    cases = load_real_dataset("skab").cases
    assert len(cases) == 34
    assert {case.train.shape for case in cases} == {(400, 8)}
    assert np.mean([case.labels.mean() for case in cases]) == pytest.approx(0.532, abs=0.001)


def test_built_in_field_sites_set_the_recovery_of_the_nstnet_paper():
    sites = [load_site(name) for name in list_datasets()]
    assert {site.preprocessing.recovery for site in sites if site.needs_grid} == {timedelta(days=1)}
