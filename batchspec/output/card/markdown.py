"""Puts a user's text into Markdown in such a way that it stays text."""

import re
from collections.abc import Iterable, Sequence


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def code(text: str) -> str:
    """Inline code that is safe in a table's cell too."""
    if text.isprintable() and text.strip() and not re.search(r"[`|\\]", text):
        return f"`{text}`"
    # Renderers disagree on escapes inside a table's code spans, but all read character references.
    visible = (c if c.isprintable() else ascii(c)[1:-1] for c in text)
    escaped = (c if c.isalnum() else f"&#{ord(c)};" for c in "".join(visible))
    return f"<code>{''.join(escaped)}</code>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
