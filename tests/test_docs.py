"""The README, the manual and the maps: links resolve, code runs, and every item of a paper is mapped."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from conftest import make_sensor_readings

from ad_companion.data.site.schema import read_site
from ad_companion.studies.reporting.results import format_item_title, read_log

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)
SLOW_SHELL_PAGES = ["arena", "cluster", "performance", "running", "teaching"]


def find_code_blocks(page, language_pattern=r"\w*"):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [code for language, code in blocks if re.fullmatch(language_pattern, language)]


def list_page_parameters(language, slow_pages=()):
    """Return a pytest parameter for each page that has a code block in `language`."""
    return [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if page.stem in slow_pages else [])
        for page in PAGES
        if find_code_blocks(page, language)
    ]


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def working_directory(tmp_path):
    """Return a directory with the input files that the pages' examples assume."""
    readings = make_sensor_readings(3000, step="1h").rename_axis("time")
    readings.iloc[2000:2005, 1] += 80
    readings[:2400].to_csv(tmp_path / "plant.csv")
    readings[2400:].to_csv(tmp_path / "june.csv")
    pumps = {f"pump_{index + 1}": readings[1000 * index : 1000 * (index + 1)] for index in range(3)}
    pumps = {name: pump.set_axis(readings.index[:1000]) for name, pump in pumps.items()}
    (tmp_path / "machines").mkdir()
    for name, pump in pumps.items():
        pump.to_csv(tmp_path / "machines" / f"{name}.csv")
    pd.concat(pumps, names=["pump"]).swaplevel().to_csv(tmp_path / "pumps.csv")
    (tmp_path / "nbs").symlink_to(ROOT / "nbs")
    return tmp_path


@pytest.mark.parametrize("path", [*PAGES, *NOTEBOOKS], ids=lambda path: path.name)
def test_links_resolve(path):
    text = path.read_text(encoding="utf-8")
    generated_targets = {"sads_fads/sim-ro/README.md"}  # a notebook cell writes this file
    for link, anchor in re.findall(r"\]\(([\w./-]+\.(?:ipynb|md|png|toml|ini|cff))(?:#([\w-]+))?\)", text):
        assert (path.parent / link).exists() or link in generated_targets, link
        if anchor and link.endswith(".md"):
            assert anchor in list_heading_anchors(path.parent / link), (link, anchor)


def test_every_code_block_has_a_tested_language():
    """test_website.py renders the Mermaid diagrams."""
    for page in PAGES:
        assert find_code_blocks(page) == find_code_blocks(page, "python|sh|toml|mermaid|crontab"), page.name
    assert [page.name for page in PAGES if find_code_blocks(page, "toml")] == ["sites.md"]


@pytest.mark.parametrize("page", list_page_parameters("python"))
def test_python_blocks_run(page, working_directory):
    script = "\n".join(find_code_blocks(page, "python"))
    subprocess.run([sys.executable, "-c", script], check=True, cwd=working_directory)


@pytest.mark.parametrize("page", list_page_parameters("sh", SLOW_SHELL_PAGES))
def test_shell_blocks_run(page, working_directory):
    """All training uses the smoke profile. `make` runs this test, so its commands are dry runs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    script = "\n".join(find_code_blocks(page, "sh")).replace("8786", str(free_port))
    script = re.sub(r" --profile \w+", "", script).replace("companion reproduce", "companion reproduce --profile smoke")
    script = script.replace("-p dataset ro -p profile standard", "-p dataset sim-ro -p profile smoke")
    script = re.sub("^make ", f"make -n -C '{ROOT}' ", script, flags=re.MULTILINE)
    if page.stem == "arena":
        script = f"ad-companion init plant.csv\n{script}"
    if page.stem == "teaching":
        script = f"ad-companion notebooks a --students\nmkdir submissions\ncp a/nbs/course/00* submissions\n{script}"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell = subprocess.Popen(["bash", "-exc", script], cwd=working_directory, env=environment, start_new_session=True)
    try:
        assert shell.wait(timeout=1800) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


def test_the_cron_line_prints_only_when_there_is_a_new_event(working_directory):
    (line,) = find_code_blocks(ROOT / "docs" / "operation.md", "crontab")
    (working_directory / "exports").mkdir()
    (working_directory / "plant.csv").rename(working_directory / "exports" / "plant.csv")
    environment = os.environ | {"HOME": str(working_directory), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    command = ["sh", "-c", line.split(maxsplit=5)[5]]
    mails = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert "is new: s1 high" in mails[0] and mails[1] == ""


def test_example_site_file_is_valid(tmp_path):
    (text,) = find_code_blocks(ROOT / "docs" / "sites.md", "toml")
    (tmp_path / "site.toml").write_text(text, encoding="utf-8")
    assert len(read_site(tmp_path / "site.toml").rules) == 2


# The numbered items of each paper, counted in its text.
CONTENTS = {
    "sads_fads": "Sections 1–5; Eqs. 1–37; Tables 1–13; Figures 1–25",
    "nstnet": "Sections 1–6; Eqs. 1–13, A1; Algorithm A1; Tables 1–10, A1–A6; Figures 1–6, A1; "
    "Appendices A, B, C, D, E, F, G",
    "latad": "Sections 1–8; Appendix A; Tables 1–5, A1; Figure 1",
    "dtsmixnet": "Sections 1–6; Eqs. 1–26; Algorithms 1–2; Tables 1–6; Figures 1–7",
}


def expand_items(text):
    """Expand a text such as "Tables 1–2, A1" to the keys {"Ta 1", "Ta 2", "Ta A1"}."""
    category, _, number_list = text.partition(" ")
    numbers = set()
    for part in number_list.split(", "):
        if number_range := re.fullmatch(r"(A?)(\d+)–A?(\d+)", part):
            prefix, first, last = number_range.groups()
            numbers |= {f"{prefix}{number}" for number in range(int(first), int(last) + 1)}
        else:
            numbers.add(part)
    return {f"{category[:2]} {number}" for number in numbers}


def read_item_locations(paper):
    """Return the last cell of each item's row in the paper's map, by the item's key."""
    text = (ROOT / "docs" / "papers" / f"{paper}.md").read_text(encoding="utf-8")
    table_rows = re.findall(r"^\| ((?:Sec|App|Eq|Alg|Tab|Fig).*?) \| .* \| (.*) \|$", text, re.MULTILINE)
    return {item: location for items, location in table_rows for item in expand_items(items)}


@pytest.mark.parametrize(
    "paper", sorted(path.stem for path in ROOT.glob("data/published/*.toml") if path.stem != "arena")
)
def test_paper_map_gives_a_notebook_or_a_reason_for_every_numbered_item(paper):
    assert expand_items("Tables 1–2, A1") == {"Ta 1", "Ta 2", "Ta A1"}
    locations = read_item_locations(paper)
    expected_items = set().union(*map(expand_items, CONTENTS[paper].split("; ")))
    assert {item for item in locations if "." not in item} == expected_items
    assert [item for item, text in locations.items() if not re.search(r"\.ipynb\)|^Left out: \w+ \w+", text)] == []


@pytest.mark.parametrize("paper", CONTENTS)
def test_paper_map_links_each_table_and_figure_to_the_notebook_that_produced_it(paper):
    locations = read_item_locations(paper)
    produced = {
        (*expand_items(format_item_title(item["item"])), notebook)
        for log_path in ROOT.glob(f"figures/{paper}/*/run.json")
        for notebook, entry in read_log(log_path.parent).items()
        for item in entry["items"]
        if re.fullmatch(r"(table|figure)_a?\d+", item.get("item", ""))
    }
    assert len(produced) > 5
    assert [(item, notebook) for item, notebook in produced if f"{paper}/{notebook}.ipynb" not in locations[item]] == []


def test_the_manual_links_only_to_result_pages_that_the_site_publishes():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"figures/(?:[\w-]+/)*(\w+)\.md[)#]", text)) == {"README", "SCORECARD"}
