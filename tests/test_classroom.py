"""The students' copy, grading, and the lessons in JupyterLab."""

import re
import secrets
import socket
import subprocess
import sys
import time

import nbformat
import pandas as pd
import pytest
from nbgrader.api import Gradebook
from playwright.sync_api import expect

from ad_companion.app.cli import main
from ad_companion.app.course.copies import copy_notebooks, list_lessons
from ad_companion.app.course.grading import find_submissions, grade_submissions
from ad_companion.app.course.lessons import BLANK_CODE, read_lesson

START_PAGE = list_lessons()[0]
CORRECT_CODE = "return celsius * 9 / 5 + 32"


def test_student_copy_has_only_the_course_without_solutions_and_its_links_resolve(tmp_path):
    assert not main(["notebooks", str(tmp_path), "--students"])
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(paths) < 100
    assert not (tmp_path / "docs" / "teaching.md").exists()
    for path in paths:
        links = re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|png|toml|ini))", path.read_text(encoding="utf-8"))
        assert [link for link in links if not (path.parent / link).exists()] == []
    for lesson_path in list_lessons():
        text = (tmp_path / "nbs" / "course" / lesson_path.name).read_text(encoding="utf-8")
        assert BLANK_CODE in text
        assert not re.search(r"Solution|Right\.|plausible mistake", text)
        nbformat.validate(nbformat.reads(text, 4))


def test_notebooks_command_keeps_a_non_empty_directory(tmp_path, capsys):
    (tmp_path / "README.md").write_text("a week of work")
    assert main(["notebooks", str(tmp_path)]) == 1
    assert "exists already" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a week of work"]


def write_submission(path, code=CORRECT_CODE, encoding="utf-8", replacements=()):
    text = nbformat.writes(read_lesson(START_PAGE, students=True)).replace(BLANK_CODE, code)
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding=encoding)


def test_submissions_are_found_in_any_layout_and_other_files_are_reported(tmp_path):
    write_submission(tmp_path / "a_00_start.ipynb", encoding="utf-8-sig")
    write_submission(tmp_path / "b [late]" / "class" / "nbs" / "course" / "renamed.ipynb")
    write_submission(tmp_path / "b [late]" / ".ipynb_checkpoints" / "renamed-checkpoint.ipynb")
    write_submission(tmp_path / "c" / "first.ipynb")
    write_submission(tmp_path / "c" / "second.ipynb")
    (tmp_path / "d.ipynb").write_text('{"cells": [')
    (tmp_path / "e.ipynb").write_bytes(b"%PDF\xff")
    (tmp_path / "f.ipynb").write_text('{"nbformat": 4.0, "nbformat_minor": 5.0, "cells": [], "metadata": {}}')
    nbformat.write(nbformat.read(START_PAGE, 4), tmp_path / "g.ipynb")
    submissions, problems = find_submissions(tmp_path, ["00_start"])
    assert list(submissions) == [("a", "00_start"), ("b_late", "00_start")]
    causes = [
        "d.ipynb is not a valid",
        "e.ipynb is not a valid",
        "f.ipynb is not a valid",
        "no graded",
        "c has several",
    ]
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))


def test_grades_are_not_written_into_a_directory_with_other_files(tmp_path, capsys):
    write_submission(tmp_path / "class" / "a.ipynb")
    assert main(["grade", str(tmp_path / "class"), "--out", str(tmp_path)]) == 1
    assert "has other files" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["class"]


def test_grade_restores_the_checks_and_ignores_warnings(tmp_path):
    write_submission(tmp_path / "class" / "right.ipynb", f"__import__('warnings').warn('x'); {CORRECT_CODE}")
    write_submission(tmp_path / "class" / "edited.ipynb", "return 0", replacements=[("check_function(", "dict(a=(")])
    assert not main(["grade", str(tmp_path / "class"), "--out", str(tmp_path / "grades")])
    grades = pd.read_csv(tmp_path / "grades" / "grades.csv", index_col="student")
    assert grades["points"].to_dict() == {"edited": 0, "right": 1}
    assert "Water freezes" in (tmp_path / "grades/feedback/edited/00_start/00_start.html").read_text("utf-8")


@pytest.mark.slow
def test_grade_continues_after_a_dead_kernel_and_runs_only_changed_submissions_again(tmp_path):
    write_submission(tmp_path / "class" / "a.ipynb", "__import__('os')._exit(1)")
    write_submission(tmp_path / "class" / "b.ipynb")
    grades = grade_submissions(tmp_path / "class", tmp_path / "grades")
    assert grades.table["points"].fillna(-1).tolist() == [-1, 1]
    assert "Kernel died" in grades.problems[0]
    executed_path = tmp_path / "grades/autograded/b/00_start/00_start.ipynb"
    modification_time = executed_path.stat().st_mtime_ns
    write_submission(tmp_path / "class" / "a.ipynb")
    assert grade_submissions(tmp_path / "class", tmp_path / "grades").table["points"].tolist() == [1, 1]
    assert executed_path.stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_mark_for_a_written_answer_is_added_and_survives_a_resubmission(tmp_path):
    lesson = nbformat.read(START_PAGE, 4)
    lesson.cells.append(nbformat.v4.new_markdown_cell("**Your answer (4 points).** Why?", id="why"))
    for name in ("course", "class"):
        (tmp_path / name).mkdir()
    nbformat.write(lesson, tmp_path / "course" / START_PAGE.name)
    text = nbformat.writes(read_lesson(tmp_path / "course" / START_PAGE.name, students=True)).replace("Why?", "So.")

    def submit_and_grade(code):
        (tmp_path / "class" / "a.ipynb").write_text(text.replace(BLANK_CODE, code), encoding="utf-8")
        return grade_submissions(tmp_path / "class", tmp_path / "grades", tmp_path / "course").table.iloc[0].tolist()

    assert submit_and_grade("return 0") == [0, 5, True]
    with Gradebook(f"sqlite:///{tmp_path}/grades/gradebook.db", "ad_companion") as gradebook:
        grade = gradebook.find_grade("00_start-why", "00_start", "00_start", "a")
        grade.manual_score = 3
        grade.needs_manual_grade = False
        gradebook.db.commit()
    assert submit_and_grade("return 0") == [3, 5, False]
    assert submit_and_grade(CORRECT_CODE)[0] == 4


@pytest.mark.slow
def test_solved_course_gets_all_automatic_points(tmp_path):
    (tmp_path / "class" / "solved").mkdir(parents=True)
    expected = []
    for path in list_lessons():
        solutions = {cell.id: cell.source for cell in nbformat.read(path, 4).cells}
        lesson = read_lesson(path, students=True)
        code_cells = [cell for cell in lesson.cells if cell.cell_type == "code"]
        for cell in code_cells:
            cell.source = solutions[cell.id]
        nbformat.write(lesson, tmp_path / "class" / "solved" / path.name)
        expected.append(sum(cell.metadata.get("nbgrader", {}).get("points", 0) for cell in code_cells))
    grades = grade_submissions(tmp_path / "class", tmp_path / "grades")
    assert grades.table["points"].tolist() == expected


@pytest.fixture
def open_lab(browser, tmp_path, monkeypatch):
    """Serve the students' copy, and return a function that opens a route of the server in a new page."""
    pytest.importorskip("jupyterlab_rise")
    copy_notebooks(tmp_path / "class", students=True)
    for variable in ("JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    token = secrets.token_hex()
    options = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token={token}"
    options += " --expose-app-in-browser --LabApp.news_url=None --LabApp.extension_manager=readonly"
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options.split()], cwd=tmp_path / "class")

    def open_page(route, height):
        page = browser.new_page(viewport={"width": 1200, "height": height})
        base_url = f"http://127.0.0.1:{port}"
        page.route(lambda url: not url.startswith(base_url), lambda route: route.abort())
        page.goto(f"{base_url}/{route}?token={token}")
        return page

    try:
        while server.poll() is None and not list(tmp_path.glob("JUPYTER_RUNTIME_DIR/*.html")):
            time.sleep(0.5)
        yield open_page
    finally:
        server.terminate()
        server.wait()


def move_slider(page, key):
    """Press `key` on the first slider, and return a screenshot of its figure once that has changed."""
    image = page.locator(".jp-Cell", has=page.get_by_role("slider")).first.locator("img")
    expect(image).to_be_visible(timeout=90_000)
    initial_source = image.get_attribute("src")
    page.get_by_role("slider").first.press(key)
    expect(image).not_to_have_attribute("src", initial_source, timeout=60_000)
    return image.screenshot()


@pytest.mark.slow
def test_slider_redraws_its_figure_before_and_after_a_page_reload(open_lab):
    page = open_lab("lab/tree/nbs/course/02_evaluation.ipynb", height=20_000)
    expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Idle", timeout=90_000)
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.get_by_text("No answer yet. Hint:")).to_be_visible(timeout=180_000)
    first_figure = move_slider(page, "ArrowLeft")
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.reload()
    assert move_slider(page, "ArrowRight") != first_figure
    assert move_slider(page, "ArrowLeft") == first_figure


@pytest.mark.slow
def test_lesson_opens_as_slides(open_lab):
    page = open_lab("rise/nbs/course/02_evaluation.ipynb", height=800)
    slide = page.locator("section.present").last
    expect(slide).to_contain_text("Goals.", timeout=90_000)
    page.keyboard.press("Space")
    expect(slide).not_to_contain_text("Goals.")
    expect(slide).to_contain_text("The example")
