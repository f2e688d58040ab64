"""The manual agrees with the tree."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import report, tables

ROOT = Path(__file__).parents[1]


def test_the_benchmark_tables_are_those_of_the_committed_results():
    page = report.PAGE.read_text()
    assert set(re.findall(r"<!-- (\w+)", page)) == tables.TABLES.keys()
    assert report.filled(page) == page


def test_an_outdated_file_is_left_out_of_every_table_that_reads_it(tmp_path, monkeypatch):
    (tmp_path / "step.json").write_text(json.dumps({"outdated": True, "rows": []}))
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    assert report.filled("<!-- step -->\n<!-- profile -->\n").count("`benchmarks/results/step.json` has an") == 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
