"""The manual's links lead somewhere, and there is one version."""

import re

import yaml

from api.schema_walk import all_fields
from grpo_api import VERSION
from grpo_api.kinds import RESOURCES
from support.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_index_lists_every_page():
    index, pages = prose(ROOT / "docs/index.md"), ROOT.glob("docs/*/*.md")
    assert [page.name for page in pages if f"({page.parent.name}/{page.name})" not in index] == []


def test_every_field_that_a_guide_names_exists():
    known = {path.replace(".0.", ".") for kind in RESOURCES for path, _ in all_fields(kind)}
    parts = "|".join({path.split(".")[1] for path in known if path.startswith("spec.")} - {"name"})
    named = re.compile(rf"`(?:spec\.)?((?:{parts})(?:\.[a-zA-Z]+)+)[`:]")
    pages = [PAGES[0], *ROOT.glob("docs/tutorials/*.md"), *ROOT.glob("docs/guides/*.md")]
    # The guide to moving has verl's names too, and files have a dot of their own.
    found = {path for page in pages if page.stem != "migrating" for path in named.findall(prose(page))}
    assert len(found) > 40
    assert [path for path in found if f"spec.{path}" not in known and not path.endswith(".safetensors")] == []


def test_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "charts/grpo-operator/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
