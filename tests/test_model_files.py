import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import pytest
import user_classes
from conftest import make_sensor_readings
from safetensors.numpy import save_file

import ad_companion as adc
from ad_companion.core import model_files
from ad_companion.core.serialization import Serializable
from ad_companion.data.sim_ro import simulate_ro
from ad_companion.detectors.registry import SAVED_TYPES
from ad_companion.detectors.ro_physics import ROPhysics


class Proportional(adc.Physics):
    def fit(self, readings):
        self.ratio_ = (readings["s1"] / readings["s0"]).mean()
        return self

    def predict(self, readings):
        return {"s1": self.ratio_ * readings["s0"]}


@pytest.fixture
def saved(tmp_path):
    adc.make_detector("fads", physics=Proportional()).fit(make_sensor_readings()).save(tmp_path / "model")
    return tmp_path / "model"


def write_state(path, state, version=2, tensors=None):
    """Write a file with this `state` and a valid checksum. Without tensors, that of format 1 is the same."""
    text = json.dumps(state)
    checksum = model_files.compute_checksum(text, tensors or {})
    save_file(tensors or {}, path, {"ad_companion": str(version), "state": text, "sha256": checksum})


def load_any_model(path):
    return model_files.load_model(path, Serializable, SAVED_TYPES)


def test_physics_cycles_and_root_causes_are_saved(tmp_path):
    plant = simulate_ro(1500).readings
    options = {"outputs": ["DifferentialPressure"], "physics": ROPhysics(), "cycles": adc.CycleRule("FeedFlow", 7)}
    detector = adc.make_detector("sads", "smoke", **options).fit(plant[:1000])
    detector.save(tmp_path / "model")
    loaded = adc.load_detector(tmp_path / "model")
    assert loaded.detect(plant).equals(detector.detect(plant)) and loaded.curves_ == detector.curves_
    causes = loaded.root_causes(plant)
    assert len(causes) and causes.equals(detector.root_causes(plant))
    assert loaded.fit(plant[:1000]).score(plant).equals(detector.score(plant))


def test_a_user_s_physics_loads_once_it_is_defined(saved, monkeypatch):
    assert adc.load_detector(saved).physics_.ratio_ == pytest.approx(
        (make_sensor_readings()["s1"] / make_sensor_readings()["s0"]).mean(), 0.01
    )
    monkeypatch.delitem(Serializable._user_classes, "Proportional")
    with pytest.raises(ValueError, match=r"Proportional.*define or import it"):
        adc.load_detector(saved)


@pytest.mark.parametrize("label", ["this.Zen", "subprocess.Popen", "ad_companion.core.serialization.Path"])
def test_a_file_cannot_name_any_other_class_or_import_a_module(tmp_path, label):
    empty_state = {"parameters": {}, "fitted": {}}
    for version, state, message in [
        (1, ["object", [label, ["dict", []]]], "needs the class"),
        (2, {"type": label} | empty_state, "unknown type"),
        (2, {"type": "detector", "class": label} | empty_state, "needs the class"),
    ]:
        write_state(tmp_path / "model", state, version)
        with pytest.raises(ValueError, match=message):
            adc.load_detector(tmp_path / "model")
    assert "this" not in sys.modules


def test_a_newer_format_is_rejected(tmp_path):
    write_state(tmp_path / "model", 1, version=model_files.FORMAT_VERSION + 1)
    with pytest.raises(ValueError, match="newer release"):
        adc.load_detector(tmp_path / "model")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"\x01", pickle.dumps]
)
def test_a_damaged_or_foreign_file_is_rejected(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        adc.load_detector(saved)


def test_a_failed_save_keeps_the_earlier_file(saved):
    before = saved.read_bytes()
    detector = adc.load_detector(saved)
    detector.physics_.rule_ = np.sqrt
    with pytest.raises(TypeError, match="cannot be saved"):
        detector.save(saved)
    assert saved.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fitted: fitted.pop("calibration"), "calibration_: Field required"),
        (lambda fitted: fitted["calibration"]["parameters"].pop("threshold"), "Calibration.*threshold: Field required"),
        (lambda fitted: fitted["schema"]["parameters"].update(resolution=1.0), "resolution: .*instance of ndarray"),
        (lambda fitted: fitted.update(extra=1), "extra_: Extra inputs"),
    ],
)
def test_invalid_state_with_a_valid_checksum_is_rejected_on_load(change, message, tmp_path):
    tensors = {}
    state = model_files.encode_value(adc.make_detector("spc").fit(make_sensor_readings()), tensors)
    change(state["fitted"])
    write_state(tmp_path / "model", state, tensors=tensors)
    with pytest.raises(ValueError, match=message):
        adc.load_detector(tmp_path / "model")


def test_arrays_under_similar_keys_get_distinct_tensor_names(tmp_path):
    detector = user_classes.MedianDistance().fit(make_sensor_readings())
    tables = {"a/b": np.zeros(1), "a": {"b": np.ones(1)}, 1: np.ones(2), "1": np.ones(3), "#2": np.ones(4)}
    detector.tables_ = tables
    detector.save(tmp_path / "model")
    np.testing.assert_equal(adc.load_detector(tmp_path / "model").tables_, tables)


FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
SAME_SIZE_DTYPES = [
    {"F64", "I64", "U64", "C64"},
    {"F32", "I32", "U32"},
    {"BOOL", "U8", "I8", "F8_E4M3"},
]


def read_header(path):
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:header_end]), content[header_end:]


def write_header(path, header, tensor_bytes):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + tensor_bytes)


def find_accepted_dtype_changes(source, directory):
    """Change each non-empty tensor to each other dtype of its size, and return the changes that still load."""
    header, tensor_bytes = read_header(source)
    accepted = []
    for name, tensor in header.items():
        if name == "__metadata__" or 0 in tensor["shape"]:
            continue
        (dtypes,) = [group for group in SAME_SIZE_DTYPES if tensor["dtype"] in group]
        for dtype in sorted(dtypes - {tensor["dtype"]}):
            write_header(directory / "changed", header | {name: tensor | {"dtype": dtype}}, tensor_bytes)
            try:
                load_any_model(directory / "changed")
                accepted.append((tensor["dtype"], dtype))
            except ValueError as error:
                assert "damaged" in str(error)
    return accepted


@pytest.mark.parametrize("source", sorted(FORMAT_1.glob("*.adc")), ids=lambda path: path.stem)
def test_a_changed_dtype_is_rejected_in_format_1(source, tmp_path):
    # A user's class may hold any dtype, and its first tensor is still in order as U64. That tensor holds timestamps,
    # whose bits are read the same either way.
    expected = [("I64", "U64")] if source.stem == "user_detector" else []
    assert find_accepted_dtype_changes(source, tmp_path) == expected


def test_a_changed_dtype_or_shape_is_rejected(tmp_path):
    detector = user_classes.MedianDistance().fit(make_sensor_readings())
    detector.counts_ = np.arange(6, dtype=np.float32).reshape(2, 3)
    detector.save(tmp_path / "model")
    assert find_accepted_dtype_changes(tmp_path / "model", tmp_path) == []

    header, tensor_bytes = read_header(tmp_path / "model")
    for name in header.keys() - {"__metadata__"}:
        shape = header[name]["shape"]
        changed = header[name] | {"shape": shape[::-1] if len(shape) > 1 else [*shape, 1]}
        write_header(tmp_path / "changed", header | {name: changed}, tensor_bytes)
        with pytest.raises(ValueError, match=r"damaged.*shapes"):
            adc.load_detector(tmp_path / "changed")


def test_user_arrays_of_any_dtype_are_saved(tmp_path):
    frame = make_sensor_readings().rename(columns={"s2": "2", "s3": "3"})
    detector = adc.make_detector("fads", outputs=np.array([2, 3], np.int16), physics=Proportional()).fit(frame)
    dtypes = ["u8", "i8", "f8", "f4", "u4", "i4", "f2", "u2", "i2", "i1", "u1", "?"]
    detector.physics_.tables_ = [np.ones(size, dtype) for size in (0, 3) for dtype in dtypes]
    detector.save(tmp_path / "model")
    assert [table.dtype for table in adc.load_detector(tmp_path / "model").physics_.tables_] == 2 * dtypes


GAIN_SOURCE = """
import ad_companion as adc

class Gain(adc.Physics):
    def predict(self, readings):
        return {"s1": 2 * readings["s0"]}
"""


@pytest.fixture
def define_class(monkeypatch):
    """Return a function that executes `source` in a module, as a notebook cell does, and returns its class `Gain`."""
    monkeypatch.setitem(Serializable._user_classes, "Gain", [])
    modules = {}

    def execute_source(module_name, source=GAIN_SOURCE):
        module = modules.setdefault(module_name, ModuleType(module_name))
        monkeypatch.setitem(sys.modules, module_name, module)
        exec(source, vars(module))
        return module.Gain

    return execute_source


def save_with_physics(physics_class, path):
    adc.make_detector("fads", physics=physics_class()).fit(make_sensor_readings(100)).save(path)
    return path


def test_two_classes_with_one_name_are_rejected(define_class, tmp_path):
    path = save_with_physics(define_class("plant_a"), tmp_path / "model")
    define_class("plant_b")
    with pytest.raises(ValueError, match=r"plant_a\.Gain and plant_b\.Gain"):
        adc.load_detector(path)


def test_a_redefined_class_replaces_its_earlier_definition(define_class, tmp_path):
    path = save_with_physics(define_class("plant_a"), tmp_path / "model")
    redefined = define_class("plant_a")
    assert type(adc.load_detector(path).physics_) is redefined


def test_a_class_of_another_base_is_never_bound(define_class, tmp_path):
    physics_class = define_class("plant_a")
    path = save_with_physics(physics_class, tmp_path / "model")
    detector_source = "from user_classes import MedianDistance\nclass Gain(MedianDistance): pass"
    define_class("plant_b", detector_source)
    assert type(adc.load_detector(path).physics_) is physics_class

    Serializable._user_classes["Gain"].remove(physics_class)
    with pytest.raises(ValueError, match=r"class Gain derived from the type 'physics', not plant_b\.Gain"):
        adc.load_detector(path)


def test_a_cloudpickle_round_trip_does_not_replace_a_class(tmp_path):
    class LocalGain(adc.Physics):
        def predict(self, readings):
            return {"s1": 2 * readings["s0"]}

    path = save_with_physics(LocalGain, tmp_path / "model")
    cloudpickle.loads(cloudpickle.dumps(LocalGain()))
    assert type(adc.load_detector(path).physics_) is LocalGain


def test_a_class_saved_from_a_script_loads_from_a_module(define_class, tmp_path):
    script = """
from ad_companion.core import model_files, serialization

class Gain(serialization.Serializable):
    pass

if __name__ == "__main__":
    import train_script  # defines Gain a second time, from the same file

    model_files.save_model(Gain(), "model")
    model_files.load_model("model", serialization.Serializable, {})
"""
    (tmp_path / "train_script.py").write_text(script)
    subprocess.run([sys.executable, "train_script.py"], check=True, cwd=tmp_path)
    imported = define_class("train_script", script)
    assert type(load_any_model(tmp_path / "model")) is imported
