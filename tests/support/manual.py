"""The README and the other Markdown pages, as code blocks, code spans, links and anchors."""

import functools
import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "examples/*/*.md")
    for path in sorted(ROOT.glob(pattern))
]


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page, *languages):
    return [t.content for t in _tokens(page) if t.type == "fence" and t.info in languages]


def block(page, language, holding):
    (found,) = (each for each in blocks(page, language) if holding in each)
    return found


def spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _inline(page))
    return [target for target in targets if target]


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    titles = (tokens[n + 1] for n, token in enumerate(tokens) if token.type == "heading_open")
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def shell_lines(page):
    """The words of each line of the shell blocks, without comments and redirections."""
    lines = "".join(blocks(page, "", "sh")).replace("\\\n", " ").splitlines()
    commands = (line for line in lines if re.match(r"[a-z]", line))  # Not diagrams.
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in commands]


def commands(page):
    """The arguments of each `trimfleet` in the shell blocks, also after `runuser ... --`."""
    lines = (line[line.index("--") + 1 :] if "--" in line else line for line in shell_lines(page))
    return [line[1:] for line in lines if line[0] == "trimfleet"]


def first_column(page, heading):
    """The code spans that start the rows of the tables whose first heading starts so."""
    found, wanted, tokens = [], False, _tokens(page)
    for n, token in enumerate(tokens):
        if token.type == "thead_open":
            wanted = tokens[n + 3].content.startswith(heading)
        elif token.type == "tr_open" and wanted:
            cell = tokens[n + 2].children
            found += [child.content for child in cell if child.type == "code_inline"]
    return found
