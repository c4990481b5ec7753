"""`reproduce --export` and `--method`, and the data files of figures."""

import re
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.studies.execution import runner
from ad_companion.studies.execution.extra_methods import assign_row_labels
from ad_companion.studies.reporting import results
from ad_companion.studies.reporting.results import ALL_DATASETS, Run
from ad_companion.studies.reporting.tables import stack_traces
from ad_companion.studies.reporting.vector_figures import render_vector_figure
from ad_companion.studies.theme import panels

DATA = pd.DataFrame({"AP": [0.25, 0.5]}, pd.Index(["a", "b"], name="method"))


def make_run(output_directory, **options):
    return Run("arena", "test", ALL_DATASETS, "smoke", 0, output_directory, **options)


def plot_points(point_count=3):
    figure, (axes,) = panels(1, width=3)
    axes.scatter(np.arange(point_count), np.arange(point_count), s=1)
    axes.set_ylabel("flow at 3σ")
    return figure


def test_vector_figures_have_embedded_fonts_no_caption_and_reproducible_bytes(tmp_path):
    files = {}
    for formats, caption in [("pdf svg", "First."), ("svg", "Other."), ("", "First.")]:
        run = make_run(tmp_path / f"with {formats}", export_formats=formats)
        run.save_figure("figure_01", plot_points(), caption, DATA)
        files[formats] = {path.suffix: path.read_bytes() for path in run.output_directory.glob("figure_01.*")}
    assert set(files[""]) == {".png", ".csv"}
    assert files[""][".png"] == files["pdf svg"][".png"]
    assert files["svg"][".svg"] == files["pdf svg"][".svg"]
    assert ElementTree.fromstring(files["svg"][".svg"]).tag.endswith("svg")
    assert "flow at 3σ" in files["svg"][".svg"].decode()
    assert b"Figure 1" not in files["svg"][".svg"]
    pdf = files["pdf svg"][".pdf"]
    assert b"/FontFile2" in pdf
    assert not re.search(rb"/Type3|/CreationDate|/Subtype /Image", pdf)


def test_only_a_dense_layer_is_rasterized():
    assert b"<image" not in render_vector_figure(plot_points(500), "svg")
    svg = render_vector_figure(plot_points(6000), "svg").decode()
    assert svg.count("<image") == 1
    assert "flow at 3σ" in svg


def test_earlier_exports_are_rewritten_with_a_newer_result(tmp_path):
    first_run = make_run(tmp_path, export_formats=["svg", "tex"])
    first_run.save_table("table_01", DATA, "")
    first_run.save_figure("figure_01", plot_points(), "", DATA)
    first_svg = (first_run.output_directory / "figure_01.svg").read_bytes()
    run = make_run(tmp_path)
    run.save_table("table_01", DATA + 0.125, "")
    run.save_figure("figure_01", plot_points(4), "", DATA)
    assert r"b & \textbf{0.625}" in (run.output_directory / "table_01.tex").read_text()
    assert (run.output_directory / "figure_01.svg").read_bytes() != first_svg
    assert not list(run.output_directory.glob("*.pdf"))


@pytest.mark.parametrize(("directory_name", "expected_columns"), [("figures", ["AP"]), ("runs", ["AP", "reading"])])
def test_readings_are_saved_except_in_the_distributed_results(tmp_path, monkeypatch, directory_name, expected_columns):
    monkeypatch.setattr(results, "get_resource_path", tmp_path.joinpath)
    run = make_run(tmp_path / directory_name)
    run.save_figure("figure_01", plot_points(), "", DATA.assign(reading=7), public_data=DATA)
    run.finish()
    assert list(adc.load_result("arena", "figure_01", ALL_DATASETS, tmp_path / directory_name)) == expected_columns


def test_traces_are_aligned_on_the_first_frame():
    readings = pd.DataFrame({"time": [1.0, 2.0], "b": [3.0, 4.0]}, [10, 11])
    forecasts = pd.DataFrame({"b": [9.0, 5.0], "c": [0.0, 0.0]}, [9, 11])
    traces = stack_traces({"reading": readings, "forecast": forecasts}, pd.DataFrame({"alarm": [0, 1]}, [10, 11]))
    assert list(traces.index) == [("time", 10), ("time", 11), ("b", 10), ("b", 11)]
    assert traces.astype(float).fillna(-1).to_numpy().tolist() == [[1, -1, 0], [2, -1, 1], [3, -1, 0], [4, 5, 1]]


def test_row_labels_never_replace_a_row_of_the_arena():
    methods = ["pca", "pca", "m.MyGRU", "m:lof", "m.Mahalanobis", "chance=spc", "a = b=m.MyGRU"]
    expected = ["pca", "MyGRU", "lof (extra)", "Mahalanobis (extra)", "chance (extra)", "a = b"]
    assert list(assign_row_labels(methods)) == expected


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--export pdf png", "export='png' is unknown"),
        ("--method spcc", "no detector 'spcc'"),
        ("--method absent_module.Model", "absent_module"),
        ("--method a=spc a=pca", "same row label 'a'"),
        ("--method a=", "LABEL=NAME"),
    ],
)
def test_invalid_option_fails_before_any_output(tmp_path, capsys, arguments, message, dry_run):
    assert main(["reproduce", *arguments.split(), *dry_run, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("paper", runner.list_papers())
def test_every_paper_notebook_passes_both_options_to_its_run(paper):
    for notebook in runner.find_paper_notebooks(paper):
        text = notebook.read_text(encoding="utf-8")
        for expected in ["extra_methods = []", "export_formats = []", "seed, out, extra_methods, export_formats)"]:
            assert expected in text, notebook.name


def collect_plotted_values(figure):
    """Yield the label and the coordinates of each line, scatter plot and image that is drawn in data coordinates."""
    for axes in figure.axes:
        for line in axes.lines:
            if line.get_transform() == axes.transData and len(line.get_xydata()) > 2:
                yield line.get_label(), line.get_xydata().T
        for collection in axes.findobj(PathCollection):
            if collection in axes.collections:
                yield collection.get_label(), np.asarray(collection.get_offsets()).T
        for image in axes.images:
            yield image.get_label(), [np.ma.filled(image.get_array().astype(float), np.nan).ravel()]


def is_in_table(values, table):
    numbers = table.reset_index(allow_duplicates=True).select_dtypes("number").to_numpy(float).ravel()
    return np.isin(np.abs(values[np.isfinite(values)]).astype("f4"), np.abs(numbers).astype("f4")).all()


@pytest.mark.slow
@pytest.mark.parametrize("paper", ["sads_fads", "nstnet", "latad", "dtsmixnet", "arena"])
def test_data_file_of_each_figure_has_the_plotted_values(paper, tmp_path, monkeypatch):
    derived_items = {  # these plot a function of their data: a graph's layout, box plots, clipped scores, cell markers
        "dtsmixnet": ["figure_04", "section_4_5_lines"],
        "nstnet": ["figure_05"],
        "latad": ["section_4_4_map"],
    }
    checked_items = []
    missing_values = []

    def check_figure(run, item, figure, caption, data, public_data=None):
        checked_items.append(item)
        plt.close(figure)
        for label, coordinates in collect_plotted_values(figure):
            if item not in derived_items.get(paper, []) and not is_in_table(coordinates[-1], data):
                missing_values.append((item, label, is_in_table(coordinates[0], data)))

    monkeypatch.setattr(Run, "save_figure", check_figure)
    for notebook in runner.find_paper_notebooks(paper):
        cells = [cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
        if any("save_figure" in cell for cell in cells):
            exec("\n".join([cells[0], f"profile, out = 'smoke', {str(tmp_path)!r}", *cells[1:]]), {})
    assert checked_items
    assert [entry for entry in missing_values if not (entry[2] and paper == "arena")] == []  # its y is the row number
