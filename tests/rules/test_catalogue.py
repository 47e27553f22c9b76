from pathlib import Path

import pytest

from torchstray.rules import Rule
from torchstray.rules.catalogue import page, parse_page

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "../src/torchstray/rules/pages"


def test_there_is_one_page_for_each_rule_and_no_other():
    assert {file.stem for file in (DOCS / PAGES).iterdir()} == set(Rule)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("## Why it matters", "## Why", "these headings"), ("```python", "```", "one block of Python")],
)
def test_a_page_out_of_shape_is_refused(old, new, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_page(Rule.SPLIT_TIE, page(Rule.SPLIT_TIE).markdown.replace(old, new))
