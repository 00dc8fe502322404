"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt  # rich depends on it

ROOT = Path(__file__).parents[2]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    found = set()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = stem = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            repeats = 0
            while anchor in found:
                repeats += 1
                anchor = f"{stem}-{repeats}"
            found.add(anchor)
    return found


def broken_links(page):
    for child in (child for token in tokens(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
                yield link


def test_every_relative_link_in_the_manual_resolves():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
    assert [f"{page.name}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_missing_file_image_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `top_k` call, explained\n\n```\n# comment [not a link](code.md)\n```\n\n"
        "[good](page.md#the-top_k-call-explained) [outside](https://example.com/x.md)\n\n"
        "| a |\n|---|\n| [bad](#comment) [gone](gone.md) ![plot](plot.png) |\n"
    )
    assert list(broken_links(page)) == ["#comment", "gone.md", "plot.png"]
