import re
from collections import Counter

import pytest

from tests.support import check_list, needs

PAGES = [needs.CHECKOUT / "README.md", *sorted((needs.CHECKOUT / "docs").glob("*.md"))]


def test_every_check_has_its_own_id_and_is_documented():
    ids = Counter(check.id for check in check_list.declared_checks())
    assert [name for name, count in ids.items() if count > 1] == []
    assert check_list.PAGE.read_text() == check_list.page()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
