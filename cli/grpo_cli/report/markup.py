"""Builds HTML in which every string is text, unless `tag` made it."""

import html
import re
from collections.abc import Iterable, Sequence

# Control codes, overrides of the writing direction, and halves of characters.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_VOID = ("meta", "wbr")


class Html(str):
    """Markup that is safe as it is."""


Content = str | Iterable["Content"] | None


def join(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape(_UNSHOWABLE.sub("\ufffd", content)))
    return Html("".join(map(join, content or ())))


def _attribute(name: str, value: str | float) -> str:
    text = join(value) if isinstance(value, str) else round(value, 1)
    return f' {name.rstrip("_").replace("_", "-")}="{text}"'


def tag(element: str, /, *content: Content, **attributes: str | float | None) -> Html:
    """In an attribute's name, a last underscore is dropped and any other becomes a dash."""
    pairs = "".join(_attribute(name, value) for name, value in attributes.items() if value is not None)
    return Html(f"<{element}{pairs}>" + ("" if element in _VOID else f"{join(content)}</{element}>"))


def table(heads: Sequence[str], rows: Iterable[Sequence[Content]]) -> Html:
    head = tag("thead", tag("tr", (tag("th", each, scope="col") for each in heads)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scroll")


def verbatim(text: str) -> Html:
    # A browser drops the first line break in a `pre`, and a reward may depend on the text's own.
    return tag("pre", f"\n{text}" if text.startswith(("\n", "\r")) else text)


def note(text: str) -> Html:
    return tag("p", text, class_="note")
