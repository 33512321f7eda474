"""`patch` changes the results of no family, and the manual says truly what it does for each."""

import re
from pathlib import Path

import pytest
import transformers

from tests.layers.hf.census import rotary_families, survey

PAGE = (Path(__file__).parents[3] / "docs" / "patch.md").read_text().partition("## Tested families")[2]
LISTED = {
    family: left
    for left, families in re.findall(r"^\| (.+?) \| (`.+`) \|$", PAGE, re.MULTILINE)
    for family in re.findall(r"`(.+?)`", families)
}
DESCRIBES_THIS_VERSION = f"transformers {transformers.__version__}" in PAGE


def runs_our_attention(left):
    return not left.startswith(("Attention", "Everything", "Unknown"))


@pytest.mark.parametrize("family", rotary_families())
def test_family(family):
    left = survey(family)
    if DESCRIBES_THIS_VERSION:
        assert left == LISTED[family]
    elif left.startswith("Unknown"):
        pytest.skip("the rule does not shrink it in this release of transformers")
    elif left.startswith("Attention") and family in LISTED:
        assert not runs_our_attention(LISTED[family])


def test_nine_in_ten_run_our_attention():
    known = [left for left in LISTED.values() if not left.startswith("Unknown")]
    ours = sum(map(runs_our_attention, known))
    assert ours >= 0.9 * len(known)
    assert f"{ours} of the {len(known)}" in PAGE
    assert not DESCRIBES_THIS_VERSION or sorted(LISTED) == rotary_families()
