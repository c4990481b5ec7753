"""A table labels a value as the paper's only if the paper gives it."""

import pandas as pd

from ad_companion.studies.reporting.results import Run


def render_table_with_claim(run, claim):
    run.published = run.published.model_copy(update={"claims": [claim]})
    table = pd.DataFrame({"AP": [0.8]}, pd.Index(["LatAD, communities"], name="method"))
    return run.save_table("section_6_operation", table, "").data


def test_value_from_outside_the_paper_is_not_labeled_as_published(tmp_path):
    run = Run("latad", "2_detection", "sim-water", "smoke", 0, tmp_path)
    (claim,) = [claim for claim in run.published.claims if claim.item == "section_6_operation"]
    external_claim = claim.model_copy(update={"datasets": ["sim-water"]})
    paper_claim = external_claim.model_copy(update={"in_paper": True})
    assert "paper" not in render_table_with_claim(run, external_claim)
    assert "(paper: 0.768)" in render_table_with_claim(run, paper_claim)
