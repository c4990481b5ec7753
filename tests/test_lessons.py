"""Each lesson runs with its solutions, and each of its checks rejects a blank and a plausible wrong answer."""

import io
import itertools
import re

import matplotlib.pyplot as plt
import nbformat
import pytest

from ad_companion.app import teaching
from ad_companion.app.course.copies import list_lessons
from ad_companion.app.course.lessons import read_lesson, remove_solutions
from ad_companion.app.teaching import IncorrectAnswerError

NOTEBOOKS = list_lessons()
LESSONS = NOTEBOOKS[1:-1]
CAPSTONE = NOTEBOOKS[-1]


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def get_sources(path, cell_type):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == cell_type]


@pytest.fixture(autouse=True)
def use_headless_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


def run_lesson(path):
    """Run the cells of `path`. Before each solution, run its blank and its mistaken form against its check."""
    lesson = nbformat.read(path, 4)
    blank_sources = {cell.id: cell.source for cell in remove_solutions(lesson).cells}
    namespace = {"__name__": "__main__", "display": repr}
    exercise_count = 0
    for index, cell in enumerate(lesson.cells):
        if cell.cell_type != "code":
            continue
        if blank_sources[cell.id] != cell.source:
            check_cell, explanation = lesson.cells[index + 1 : index + 3]
            assert re.search(r"^check_(function|gradients)\(", check_cell.source, re.MULTILINE)
            assert explanation.source.startswith("**Solution.**")
            mistake = re.findall(r"```python\n(.*?)```", explanation.source, re.DOTALL)[-1]
            exec(blank_sources[cell.id], namespace)
            with pytest.raises(Exception, match=r"Hint: .{20}"):
                exec(check_cell.source, namespace)
            exec(cell.source, namespace)
            exec(mistake, namespace)
            with pytest.raises(IncorrectAnswerError, match=r"^Incorrect"):
                exec(check_cell.source, namespace)
            exercise_count += 1
        exec(cell.source, namespace)
    return exercise_count


@parametrize_paths(NOTEBOOKS)
def test_each_check_rejects_a_blank_and_a_mistake_and_accepts_the_solution(path, capsys):
    exercise_count = run_lesson(path)
    assert capsys.readouterr().out.count("Right.") >= exercise_count >= (3 if path in LESSONS else 1)


@pytest.mark.slow
@parametrize_paths(NOTEBOOKS[1:])
def test_lesson_runs_without_real_data(path, capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("AD_COMPANION_DATA", raising=False)
    monkeypatch.setenv("AD_COMPANION_DOWNLOADS", str(tmp_path / "downloads"))
    exercise_count = run_lesson(path)
    assert capsys.readouterr().out.count("Right.") >= exercise_count
    assert not (tmp_path / "downloads").exists()


@parametrize_paths(LESSONS)
def test_lesson_has_goals_derivations_a_slider_and_a_reading_list(path):
    text = "\n".join(get_sources(path, "markdown"))
    assert all(part in text for part in ("**Goals.**", "**Prerequisites.**", "## Further reading"))
    assert text.count("$$") >= 2 * 5
    assert any("explore(" in source for source in get_sources(path, "code"))


def test_students_write_a_network_in_four_lessons():
    assert sum("\ncheck_gradients(" in "\n".join(["", *get_sources(path, "code")]) for path in LESSONS) >= 4


def test_capstone_is_worth_100_points():
    cells = read_lesson(CAPSTONE, students=True).cells
    assert sum(cell.metadata.get("nbgrader", {}).get("points", 0) for cell in cells) == 100


@pytest.mark.slow
@parametrize_paths(LESSONS)
def test_each_slider_changes_its_figure_and_all_extreme_positions_render(path, monkeypatch):
    def render_pixels(figure):
        buffer = io.BytesIO()
        figure.savefig(buffer, format="raw")
        plt.close(figure)
        return buffer.getvalue()

    def explore(draw, **choices):
        for extremes in itertools.product(*[(values[0], values[-1]) for values in choices.values()]):
            render_pixels(draw(**dict(zip(choices, extremes, strict=True))))
        for name, values in choices.items():
            assert len({render_pixels(draw(**{name: value})) for value in values}) == len(values), name

    monkeypatch.setattr(teaching, "explore", explore)
    exec("\n".join(get_sources(path, "code")), {"__name__": "__main__", "display": repr})
