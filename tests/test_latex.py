"""LaTeX tables, against cases worked by hand and against pdflatex."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ad_companion as adc
from ad_companion.studies.reporting.latex import get_metric_direction, to_latex
from ad_companion.studies.reporting.latex_text import MATH_COMMANDS, TEXT_COMMANDS, escape_latex
from ad_companion.studies.reporting.results import list_saved_items

RESULTS_DIRECTORY = Path(__file__).parent.parent / "figures"
requires_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex on the PATH")


def make_table(columns, methods="abc"):
    table = pd.DataFrame(columns)
    return table.set_axis(pd.Index(list(methods)[: len(table)], name="method"))


def get_tabular_lines(latex):
    return latex.split("\\toprule\n")[1].split("\n\\bottomrule")[0].splitlines()


def get_bold_cells(latex):
    return re.findall(r"\\textbf\{([^}]*)\}", latex)


def compile_document(directory, body, packages="booktabs"):
    document = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    (directory / "document.tex").write_text(document, encoding="ascii")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "document.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    return (directory / "document.log").read_text(errors="replace")


def test_table_has_means_deviations_published_values_and_missing_values():
    columns = {
        "AP": [0.8124, 0.9, np.nan],
        "AP sd": [0.0104, 0.02, np.nan],
        "false alarms": [0.01, 0.25, 0.5],
        "seeds": [3, 3, 1200],
        "converged": [True, False, True],
        "AP (paper)": [0.95, None, None],
    }
    assert get_tabular_lines(to_latex(make_table(columns))) == [
        r"method & AP & AP (paper) & false alarms & seeds & converged \\",
        r"\midrule",
        r"a & 0.812 $\pm$ 0.010 & 0.95 & \textbf{0.01} & 3 & yes \\",
        r"b & \textbf{0.900 $\pm$ 0.020} & -- & 0.25 & 3 & no \\",
        r"c & -- & -- & 0.50 & 1,200 & yes \\",
    ]


def test_each_condition_has_its_own_best_row():
    index = pd.MultiIndex.from_product([["x", "y"], ["a", "b"]], names=["protocol", "method"])
    table = pd.DataFrame({"MAE": [1, 2, 4, 3]}, index)
    assert get_tabular_lines(to_latex(table))[2:] == [
        r"x & a & \textbf{1} \\",
        r" & b & 2 \\",
        r"\midrule",
        r"y & a & 4 \\",
        r" & b & \textbf{3} \\",
    ]
    assert get_bold_cells(to_latex(table.swaplevel())) == ["1", "3"]
    assert get_bold_cells(to_latex(table, group_levels=[])) == ["1"]
    assert get_bold_cells(to_latex(table, directions={"MAE": 1})) == ["2", "4"]
    assert get_bold_cells(to_latex(table.rename_axis(["protocol", "output"]))) == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.9001, 0.9004, 0.5], ["0.900", "0.900"]), ([1, 1, 1], []), ([0.5, None, None], []), ([None] * 3, [])],
)
def test_values_that_look_equal_tie_and_a_best_needs_a_worse(values, expected):
    assert get_bold_cells(to_latex(make_table({"F1": values}).astype(float))) == expected


@pytest.mark.parametrize(
    ("direction", "columns"),
    [
        (1, ["AP", "nAP", "VUS-PR", "F1, oracle", "row F1 at 2σ", "R2", "P@K", "event recall", "top 1", "Difficult"]),
        (-1, ["MAE", "false alarms a day", "delay (min)", "recovery (rows)", "score (µs a row)", "mean rank"]),
        (0, ["AP low", "F1 high", "AP lead", "change in AP", "chance AP", "AP (paper)", "threshold", "Recovery"]),
    ],
)
def test_metric_directions(direction, columns):
    assert {get_metric_direction(column) for column in columns} == {direction}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1234.5678, 1.44, 0.00676], ["1,235", "1.4", "0.007"]),
        ([-0.25, 0.5, 0], ["$-$0.25", "0.50", "0.00"]),
        ([0.51234, 0.000341, 1.36e-15], ["0.512", "0.00034", r"$1.4 \times 10^{-15}$"]),
        ([np.inf, -np.inf, 2], [r"$\infty$", r"$-$$\infty$", "2"]),
    ],
)
def test_numbers_keep_their_sign_and_magnitude(values, expected):
    lines = get_tabular_lines(to_latex(make_table({"value": values})))[2:]
    assert [line[4:-3] for line in lines] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50 % & $5 #1 a_b {x}", r"50 \% \& \$5 \#1 a\_b \{x\}"),
        (r"\input ~^", r"\textbackslash{}input \textasciitilde{}\textasciicircum{}"),
        ("<a|b>", r"\textless{}a\textbar{}b\textgreater{}"),
        ("[1]\n* --", "{[}1{]} {*} -{}-"),
        ("±3σ µg/m³ ℃ →", r"$\pm$3$\sigma$ $\mu$g/m$^{3}$ $^\circ$C $\rightarrow$"),
        ("Tempe\u0301rature ü", r"Temp\'{e}rature \"{u}"),
        ("温", "{[}U+6E29{]}"),
    ],
)
def test_escaping(text, expected):
    assert escape_latex(text) == expected


@given(st.text())
def test_escaped_text_is_printable_ascii_without_an_active_character(text):
    escaped = escape_latex(text)
    assert escaped.isascii()
    assert escaped.isprintable()
    assert not re.search(r"(?<!\\)[%&#]", escaped)


def test_long_table_continues_under_one_number_with_one_best():
    latex = to_latex(pd.DataFrame({"AP": np.arange(90)}), "Long.", "tab:long")
    assert latex.count(r"\begin{table}") == 3
    assert latex.count(r"\addtocounter{table}{-1}") == 2
    assert latex.count(r"\label") == 1
    assert get_bold_cells(latex) == ["89"]


def test_invalid_label_and_duplicate_columns_raise():
    with pytest.raises(ValueError, match="label='a}b'"):
        to_latex(make_table({"AP": [1]}), label="a}b")
    with pytest.raises(ValueError, match="distinct names"):
        to_latex(pd.DataFrame([[1, 2]], columns=["AP", "AP"]))


@requires_pdflatex
def test_every_symbol_and_table_shape_compiles_with_booktabs_alone(tmp_path):
    symbols = [*TEXT_COMMANDS, *MATH_COMMANDS, *map(chr, range(0x180)), "ệ", "温", "x²³", "😀"]
    texts = ["".join(symbols[start : start + 8]) for start in range(0, len(symbols), 8)]
    wide_table = pd.DataFrame(np.eye(2, 4), columns=pd.MultiIndex.from_product([["x_1", "y"], ["AP", "AP sd"]]))
    tables = [
        make_table({"AP": np.arange(len(texts)), "[note]": texts}, texts),
        make_table({"*": ["long & " * 20, None], "mixed": [1.5, pd.Timestamp("2024-03-01")]}, ["[a]", "*b"]),
        make_table({"AP": pd.array([1, None], "Int64"), "hit": pd.array([True, None], "boolean")}),
        make_table({"AP": []}),
        wide_table,
    ]
    body = "".join(to_latex(table, "".join(TEXT_COMMANDS) + "3σ", "tab:a_b") + r"\clearpage" for table in tables)
    assert "Missing character" not in compile_document(tmp_path, body)


@pytest.mark.slow
@requires_pdflatex
def test_every_committed_table_compiles_and_fits_its_page(tmp_path):
    floats = []
    for log_path in RESULTS_DIRECTORY.glob("*/*/run.json"):
        paper, dataset, _ = log_path.parts[-3:]
        for item, record in list_saved_items(log_path.parent).items():
            if record["kind"] == "table":
                floats.append(to_latex(adc.load_result(paper, item, dataset), record["caption"]))
    assert len(floats) > 100
    log = compile_document(tmp_path, "\\clearpage\n".join(floats), "booktabs,graphicx")
    assert not re.findall("Missing character|Float too large", log)
