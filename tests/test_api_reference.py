"""The Markdown of the API reference."""

from ad_companion.app.api_reference import format_docstring, format_entry
from ad_companion.data.features.scaling import Standardizer


def test_docstring_sections_become_lists_and_markup_is_escaped_outside_code():
    docstring = """Scale `a * b` by 2 * c.

    Args:
        values: Shape (row_count,),
            in m/s.

    Returns:
        Two arrays: the means and the scales.

    Raises:
        ValueError: If a value is < 0.
    """
    expected = [
        r"Scale `a * b` by 2 \* c.",
        "**Parameters**",
        "- `values`: Shape (row\\_count,), in m/s.",
        "**Returns**",
        "- Two arrays: the means and the scales.",
        "**Raises**",
        r"- `ValueError`: If a value is \< 0.",
    ]
    assert format_docstring(docstring).split("\n\n") == expected


def test_class_entry_documents_methods_and_class_methods_and_links_its_notebook():
    entry = format_entry("Standardizer", Standardizer)
    assert "Standardizer(center, scale, clip_limit=inf, is_constant=None)" in entry
    assert "\nfit(readings, resolution, clip_limit=inf, estimator=...)\n" in entry
    assert "- `resolution`: " in entry
    assert "\ntransform(values)\n" in entry
    assert "(../nbs/1_data/features/03_scaling.ipynb)" in entry
