"""Files that a release saved must load, and give the results that they gave then."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import user_classes  # noqa: F401  (defines the classes that two fixtures name)

import ad_companion as adc
from ad_companion.core.model_files import encode_value

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
NAMES = sorted(path.stem for path in FORMAT_1.glob("*.adc"))
TEXT_COLUMNS = ["source", "rules", "contributors", "masked"]


def read_table(path):
    return pd.read_csv(path, index_col="time", parse_dates=True)


def load_model(path):
    return (adc.load_monitor if path.stem.startswith("monitor") else adc.load_detector)(path)


def read_inputs(name):
    return read_table(FORMAT_1 / "inputs" / ("ro.csv" if name == "sads_ro" else "readings.csv"))


def assert_stored_results(model, name):
    expected = read_table(FORMAT_1 / f"{name}.csv")
    readings = read_inputs(name)
    history = readings[: -len(expected)]
    test = readings[-len(expected) :]
    actual = model.detect(test, history=history).join(model.explain(test, history=history).add_prefix("share "))
    assert list(actual) == list(expected)
    for column in expected.columns.intersection(TEXT_COLUMNS):
        assert list(actual.pop(column)) == list(expected.pop(column).astype("str").fillna(""))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_freq=False, rtol=1e-3, atol=1e-4)


def test_the_fixtures_cover_the_25_detectors_of_format_1():
    assert len(set(NAMES) & set(adc.list_detectors())) == 25


@pytest.mark.parametrize("name", NAMES)
def test_a_format_1_file_gives_its_stored_results_before_and_after_saving_again(name, tmp_path):
    model = load_model(FORMAT_1 / f"{name}.adc")
    assert_stored_results(model, name)
    model.save(tmp_path / f"{name}.adc")
    assert_stored_results(load_model(tmp_path / f"{name}.adc"), name)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_format_1_file_can_be_fitted_again(name):
    readings = read_inputs(name)
    model = load_model(FORMAT_1 / f"{name}.adc").fit(readings[:-60])
    assert model.detect(readings[-60:], history=readings[:-60])["score"].notna().any()


def collect_schema(node, schema):
    """Add the keys of each object under the JSON `node` to `schema`, by type id. Weight keys are listed too."""
    if isinstance(node, dict) and "fitted" in node and "class" not in node:
        keys = schema.setdefault(node["type"], set())
        keys |= {f"{section}/{key}" for section in ("parameters", "fitted") for key in node[section]}
        keys |= set(re.findall(r'"tensor": "[^"]*/weights/(?:\d+/)?([^"]+)"', json.dumps(node)))
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            collect_schema(child, schema)


def compute_schema():
    schema = {}
    for name in NAMES:
        collect_schema(encode_value(load_model(FORMAT_1 / f"{name}.adc"), {}), schema)
    return {type_id: " ".join(sorted(keys)) for type_id, keys in sorted(schema.items())}


def test_the_keys_of_format_2_are_unchanged():
    """After a release, a change here needs a new format version and a migration."""
    assert compute_schema() == json.loads((FORMAT_1.parent / "format_2_schema.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_format_2_names_no_module_and_no_private_attribute(name):
    state = json.dumps(encode_value(load_model(FORMAT_1 / f"{name}.adc"), {}))
    assert "ad_companion" not in state and '"_' not in state
