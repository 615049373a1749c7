"""Hooks for MkDocs, named in mkdocs.yml."""

import re
from pathlib import Path

DOCS = Path(__file__).parent


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site has only docs/, so a link to another file of the checkout becomes its text.

    One whose file is missing stays a link, which fails the build.
    """
    outside = r"\[([^\]]+)\]\((\.\./[^)#]*)[^)]*\)"
    return re.sub(outside, lambda link: link[1] if (DOCS / link[2]).exists() else link[0], markdown)
