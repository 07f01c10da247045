"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import re
import runpy

import pytest

import ftsafe.stress
from support import CHECKOUT, FREE_THREADED, run_python

PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "CONTRIBUTING.md",
    CHECKOUT / "CHANGELOG.md",
    *sorted((CHECKOUT / "docs").glob("*.md")),
]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (program := tmp_path / "examples.py").write_text("\n".join(examples_in(page)))
    done = run_python(program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    targets = {page: re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()) for page in PAGES}
    assert [(page.name, link) for page in PAGES for link in targets[page] if not (page.parent / link).exists()] == []
    assert {str(page.relative_to(CHECKOUT)) for page in PAGES[1:]} <= set(targets[PAGES[0]])


def test_links_to_headings_find_them():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
            headings = re.findall(r"^#+ (.+)", (page.parent / name if name else page).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


@pytest.mark.parametrize("tool", ["catalogue", "reference"])
def test_a_generated_page_is_current(tool):
    generator = runpy.run_path(CHECKOUT / "tools" / f"{tool}.py")
    assert generator["PAGE"].read_text() == generator["page"](), f"run `make {tool}`"


def test_the_reference_describes_every_public_name():
    described = dict(re.findall(r"^### `(\w+).*\n(.*)", (CHECKOUT / "docs" / "api.md").read_text(), re.MULTILINE))
    assert list(described) == [*ftsafe.__all__, *ftsafe.stress.__all__]
    # A dataclass without a docstring is given its signature as one.
    assert [name for name, text in described.items() if not text or text.startswith(f"{name}(")] == []


def test_the_readmes_race_is_mended_by_the_one_line():
    race, _, line, right = re.findall(r"^```\w+\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL)[:4]
    gil = "import sys; print(getattr(sys, '_is_gil_enabled', lambda: True)())"
    done = run_python("-c", line + race + gil, env={"PYTHON_GIL": None})
    assert done.stdout == f"{right}{not FREE_THREADED}\n", done.stderr
