"""Which files `detect` replaces, and what a killed or concurrent run leaves."""

import errno
import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import make_sensor_readings
from user_classes import MedianDistance

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.core.files import open_atomic_path, write_atomically
from ad_companion.data.site.schema import Site
from ad_companion.detectors.adapter import Borrowed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is not available")
OUTPUT_DIRECTORY = Path("out")
RESULT_NAMES = ["events.csv", "monitor.adc", "report.html", "scores.csv"]
KILLED_EXIT_CODE = 9


@pytest.fixture(autouse=True)
def create_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ad_companion.app.report.get_plotlyjs", str)  # keeps each report small
    readings = make_sensor_readings(300, columns=2, step="1h")
    readings.iloc[250, 0] += 8 * readings["s0"].std()
    readings.to_csv("plant.csv")


def run_detect(*options):
    return main(["detect", "plant.csv", "--out", str(OUTPUT_DIRECTORY), *options])


def read_visible_files(directory=OUTPUT_DIRECTORY):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def list_hidden_files():
    return sorted(path.name for path in OUTPUT_DIRECTORY.glob(".*"))


def remove_manifest():
    """Leave the directory as a release without manifests wrote it."""
    for path in OUTPUT_DIRECTORY.glob(".*"):
        path.unlink()


def get_saved_method():
    return type(adc.load_monitor(OUTPUT_DIRECTORY / "monitor.adc").detector_).__name__


def run_until_killed(action, operation_index):
    """Run `action` in a child that exits at once before its file operation of this index. Return whether it did."""
    if process_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, KILLED_EXIT_CODE)
        return exit_code == KILLED_EXIT_CODE
    counter = itertools.count()

    def add_exit_check(operation):
        return lambda *args, **kwargs: (
            os._exit(KILLED_EXIT_CODE) if next(counter) == operation_index else operation(*args, **kwargs)
        )

    try:
        signal.alarm(60)
        for name in ("replace", "unlink", "rmdir", "mkdir"):
            setattr(os, name, add_exit_check(getattr(os, name)))
        Path.touch = add_exit_check(Path.touch)
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_user_file_raises_an_error_before_training(name, monkeypatch, capsys):
    result = adc.detect("plant.csv", method="spc")
    OUTPUT_DIRECTORY.mkdir()
    (OUTPUT_DIRECTORY / name).write_text("mine")
    monkeypatch.setattr(adc.Monitor, "fit", lambda *_: pytest.fail("training started"))
    assert run_detect() == 1
    assert name in capsys.readouterr().err
    assert list(OUTPUT_DIRECTORY.iterdir()) == [OUTPUT_DIRECTORY / name]
    with pytest.raises(ValueError, match=name):
        result.write(OUTPUT_DIRECTORY)
    assert read_visible_files() == {name: b"mine"}


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_edited_result_is_not_replaced_until_it_is_moved(name):
    assert run_detect("--method", "spc") == 0
    with (OUTPUT_DIRECTORY / name).open("ab") as file:
        file.write(b"checked by Ada\n")
    expected = read_visible_files()
    assert run_detect("--method", "pca") == 1
    assert read_visible_files() == expected
    (OUTPUT_DIRECTORY / name).rename(OUTPUT_DIRECTORY / "edited")
    assert run_detect("--method", "pca") == 0
    assert get_saved_method() == "PCAError"


@pytest.mark.parametrize("header", ["time,s0,s1", "time,Tür,s1"])
def test_results_without_a_manifest_are_recognized_by_content(header):
    rows = Path("plant.csv").read_text().partition("\n")[2]
    Path("plant.csv").write_text(f"{header}\n{rows}", encoding="utf-8")
    assert run_detect("--method", "spc") == 0
    remove_manifest()
    (OUTPUT_DIRECTORY / ".scores.csv.0123abcd.part").touch()
    (OUTPUT_DIRECTORY / "..monitor.adc.0123abcd.part.4567cdef.part").touch()
    assert run_detect("--method", "pca") == 0
    assert get_saved_method() == "PCAError"
    assert list_hidden_files() == [".ad-companion.lock", ".ad-companion.sha256"]


def test_format_1_monitor_without_a_manifest_is_recognized():
    assert run_detect("--method", "spc") == 0
    remove_manifest()
    shutil.copy(Path(__file__).parent / "fixtures/format_1/monitor_default.adc", OUTPUT_DIRECTORY / "monitor.adc")
    assert run_detect("--method", "pca") == 0
    assert get_saved_method() == "PCAError"


@pytest.mark.parametrize("has_manifest", [True, False])
def test_monitor_that_the_user_saved_can_be_used_and_is_never_replaced(has_manifest):
    assert run_detect("--method", "spc") == 0
    if not has_manifest:
        remove_manifest()
    adc.Monitor(Site(), "pca").fit(adc.read_sensors("plant.csv")).save(OUTPUT_DIRECTORY / "monitor.adc")
    expected = (OUTPUT_DIRECTORY / "monitor.adc").read_bytes()
    assert run_detect() == 1
    assert run_detect("--model", "out/monitor.adc") == 0
    assert run_detect() == 1
    assert (OUTPUT_DIRECTORY / "monitor.adc").read_bytes() == expected


def test_run_with_a_model_keeps_the_monitor_and_warns_if_it_used_another(capsys):
    adc.detect("plant.csv", method="pca").write("other")
    assert run_detect("--method", "spc") == 0
    assert run_detect("--model", "out/monitor.adc") == 0
    assert "did not produce" not in capsys.readouterr().out
    assert run_detect("--model", "other/monitor.adc") == 0
    assert "did not produce" in capsys.readouterr().out
    assert get_saved_method() == "SPC"
    assert run_detect("--method", "pca") == 0
    assert get_saved_method() == "PCAError"


@requires_fork
def test_kill_at_any_file_operation_leaves_one_complete_version():
    adc.detect("plant.csv", method="spc").write("old")
    Path("old/notes.txt").write_text("mine")
    result = adc.detect("plant.csv", method="pca")
    result.write("new")
    old = read_visible_files("old")
    new = read_visible_files("new")
    assert all(old[name] != new[name] for name in RESULT_NAMES)

    def get_versions():
        files = read_visible_files()
        assert files.pop("notes.txt") == b"mine"
        assert all(files[name] in (old[name], new[name]) for name in files if name != "monitor.adc")
        return {name: "old" if content == old[name] else "new" for name, content in files.items()}

    outcomes = set()
    for operation_index in itertools.count():
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        shutil.copytree("old", OUTPUT_DIRECTORY)
        if not run_until_killed(lambda: result.write(OUTPUT_DIRECTORY), operation_index):
            break
        visible_count = len(get_versions())
        assert len(set(get_versions().values())) <= 1
        run_until_killed(get_saved_method, 2)  # the recovery is interrupted too
        assert len(set(get_versions().values())) <= 1
        version = {"SPC": "old", "PCAError": "new"}[get_saved_method()]
        assert get_versions() == dict.fromkeys(RESULT_NAMES, version)
        assert list_hidden_files() == [".ad-companion.lock", ".ad-companion.sha256"]
        result.write(OUTPUT_DIRECTORY)
        outcomes.add((version, visible_count))
    assert outcomes == set(itertools.product(["old", "new"], range(5)))


def kill_when_no_result_is_visible():
    result = adc.detect("plant.csv", method="spc")
    for operation_index in itertools.count():
        result.write(OUTPUT_DIRECTORY)
        assert run_until_killed(lambda: result.write(OUTPUT_DIRECTORY), operation_index)
        if not read_visible_files():
            return


@requires_fork
@pytest.mark.parametrize("options", [["--model", "out/monitor.adc"], ["--method", "pca"]])
def test_command_recovers_an_interrupted_write_but_not_over_a_user_file(options):
    kill_when_no_result_is_visible()
    (OUTPUT_DIRECTORY / "events.csv").write_text("mine")
    assert run_detect(*options) == 1
    assert (OUTPUT_DIRECTORY / "events.csv").read_text() == "mine"
    (OUTPUT_DIRECTORY / "events.csv").unlink()
    assert run_detect(*options) == 0
    assert sorted(read_visible_files()) == RESULT_NAMES
    assert list_hidden_files() == [".ad-companion.lock", ".ad-companion.sha256"]


def test_file_that_cannot_be_renamed_rolls_the_write_back(monkeypatch, capsys):
    assert run_detect("--method", "spc") == 0
    expected = read_visible_files()
    replace = Path.replace

    def replace_unless_open(path, target):  # as on Windows, while a spreadsheet has the file open
        if path == OUTPUT_DIRECTORY / "scores.csv":
            raise PermissionError(errno.EACCES, "The file is in use")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    assert run_detect("--method", "pca") == 1
    assert read_visible_files() == expected
    assert "in use" in capsys.readouterr().err


def test_concurrent_writes_leave_the_results_of_one():
    results = {"SPC": adc.detect("plant.csv", method="spc"), "PCAError": adc.detect("plant.csv", method="pca")}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda result: result.write(OUTPUT_DIRECTORY), [*results.values()] * 4))
    results[get_saved_method()].write("expected")
    for name in ("scores.csv", "events.csv", "report.html"):
        assert read_visible_files()[name] == read_visible_files("expected")[name]


@requires_fork
def test_write_removes_stale_temporary_files_and_keeps_those_in_use():
    path = OUTPUT_DIRECTORY / "table[1].csv"

    def exit_while_writing():
        with open_atomic_path(path) as temporary_path:
            temporary_path.write_text("killed")
            os._exit(KILLED_EXIT_CODE)

    with open_atomic_path(path) as temporary_path:
        temporary_path.write_text("last")
        assert run_until_killed(exit_while_writing, operation_index=None)
        assert len(list(OUTPUT_DIRECTORY.glob(".*.part"))) == 2
        write_atomically(path, "first")
        assert list(OUTPUT_DIRECTORY.glob(".*.part")) == [temporary_path]
    assert list(OUTPUT_DIRECTORY.iterdir()) == [path]
    assert path.read_text() == "last"


def test_detector_that_cannot_be_saved_gives_tables_and_removes_the_earlier_monitor():
    assert run_detect("--method", "spc") == 0
    with pytest.warns(UserWarning, match="No monitor was saved for Borrowed. A KNN cannot be saved"):
        adc.detect("plant.csv", method=Borrowed()).write(OUTPUT_DIRECTORY)
    files = read_visible_files()
    assert sorted(files) == ["events.csv", "report.html", "scores.csv"]
    assert b"No monitor was saved" in files["report.html"]
    assert b"Borrowed monitored" in files["report.html"]


def test_detector_that_cannot_be_saved_keeps_a_user_monitor():
    write_atomically(OUTPUT_DIRECTORY / "monitor.adc", "mine")
    with pytest.warns(UserWarning, match="No monitor was saved|did not produce"):
        adc.detect("plant.csv", method=Borrowed()).write(OUTPUT_DIRECTORY)
    files = read_visible_files()
    assert files["monitor.adc"] == b"mine"
    assert b"did not produce" in files["report.html"]


def test_user_detector_is_written_with_the_documented_keyword():
    result = adc.detect("plant.csv", method=MedianDistance())
    result.write(folder="out")
    assert adc.detect("plant.csv", model="out/monitor.adc").scores["score"].equals(result.scores["score"])
