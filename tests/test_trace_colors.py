"""The traces of one subplot can be distinguished without color vision."""

from itertools import combinations
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

from ad_companion.studies.sads_fads import figures

MIN_LIGHTNESS_DIFFERENCE = 20
RAMP = pd.Series(np.arange(40.0), pd.date_range("2024-01-01", periods=40, freq="h"))


def compute_lightness(color):
    """Return the CIELAB lightness L* of an sRGB `color`, from 0 to 100."""
    channels = np.array(to_rgb(color))
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722]
    return 116 * np.cbrt(luminance) - 16 if luminance > 0.008856 else 903.3 * luminance


def plot_detection():
    table = pd.DataFrame(dict.fromkeys(["physics", "observed", "predicted", "score", "threshold"], RAMP))
    outcome = SimpleNamespace(table=table.assign(cycle=0, alarm=False))
    return figures.plot_detection({"leak-free": outcome}, "flow", "gpm")


def plot_cycles():
    return figures.plot_cycles(RAMP.to_frame("flow"), RAMP // 5, {})


def plot_injections():
    return figures.plot_injections(figures.compute_injection_traces(RAMP.to_frame("flow"), "flow", 10, 1.0), "flow")


@pytest.mark.parametrize(("color", "expected"), [("black", 0), ("white", 100), ("#FF0000", 53.24), ("#0000FF", 32.30)])
def test_lightness_matches_the_cielab_values_of_srgb_colors(color, expected):
    assert compute_lightness(color) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("plot", [plot_detection, plot_cycles, plot_injections])
def test_traces_differ_in_color_and_also_in_lightness_or_line_style(plot):
    figure = plot()
    plt.close(figure)
    traces = [line for line in figure.axes[0].lines if line.get_marker() == "None" and line.get_linewidth() > 0.5]
    assert len(traces) >= 3
    for first, second in combinations(traces, 2):
        difference = abs(compute_lightness(first.get_color()) - compute_lightness(second.get_color()))
        assert first.get_color() != second.get_color()
        assert difference >= MIN_LIGHTNESS_DIFFERENCE or first.get_linestyle() != second.get_linestyle()


def test_legend_shows_the_style_of_each_trace():
    figure = plot_detection()
    plt.close(figure)
    axes = figure.axes[0]
    for trace, handle in zip(axes.lines, axes.get_legend().get_lines(), strict=True):
        assert (handle.get_color(), handle.get_linestyle()) == (trace.get_color(), trace.get_linestyle())
