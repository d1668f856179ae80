"""docs/config-reference.md matches the schemas, and its links lead to its headings."""

import re
import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "docs" / "write_config_reference.py"
PAGE = SCRIPT.with_name("config-reference.md")


def test_the_page_is_up_to_date():
    current = PAGE.read_text(encoding="utf-8") == runpy.run_path(str(SCRIPT))["render"]()
    assert current, "docs/config-reference.md is out of date. Run: python docs/write_config_reference.py"


def test_each_link_has_one_heading():
    text = PAGE.read_text(encoding="utf-8")
    anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^## (.*)", text)]
    assert len(anchors) == len(set(anchors))
    assert set(re.findall(r"\]\(#(.*?)\)", text)) <= set(anchors)
