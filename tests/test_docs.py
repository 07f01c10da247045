"""The manual's examples run, its links lead somewhere, and its catalogue is the registry's."""

import re
import runpy

import pytest

from support import CHECKOUT, run_python

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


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
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(targets[PAGES[0]])


def test_the_catalogue_is_current():
    catalogue = runpy.run_path(CHECKOUT / "tools" / "catalogue.py")
    assert catalogue["PAGE"].read_text() == catalogue["page"](), "run `make catalogue`"
