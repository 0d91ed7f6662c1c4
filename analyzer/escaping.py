"""Keeps the user's text as text, in a terminal and in Markdown."""

import re

# Terminal escapes, and the marks that reverse the direction of the text around them.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"([\\`*_\[\]<>|~&#$@!])")


def printable(text: str, *, newlines: bool = False) -> str:
    """`text` with control characters spelled out, so that a terminal does not obey them."""

    def spell(match: re.Match[str]) -> str:
        return "\n" if newlines and match[0] == "\n" else ascii(match[0])[1:-1]

    return _CONTROL.sub(spell, text)


def markdown(text: str) -> str:
    """`text` for a Markdown paragraph or table cell."""
    return _MARKDOWN.sub(r"\\\1", printable(text))
