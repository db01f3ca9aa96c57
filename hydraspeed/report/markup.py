"""The page's building blocks. They escape every `str`, so only `Html` can become markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from hydraspeed.report.records import Record, number

MISSING = "\N{EN DASH}"


class Html(str):
    """Text that is markup already."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(name: str, *children: str, style: str = "") -> Html:
    attribute = f' class="{escape(style)}"' if style else ""
    return Html(f"<{name}{attribute}>{join(children)}</{name}>")


def figure(value: Any) -> str:
    """A number with the digits that are worth reading."""
    if number(value) is None:
        return MISSING
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    unit, name = next(
        (each for each in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")) if count >= each[0]), (1, "B")
    )
    return f"{count / unit:,.{0 if unit == 1 else 1}f} {name}"


def setting(value: Any) -> str:
    """As it would be written in an override."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def badge(status: str) -> Html:
    tone = {"done": "good", "ok": "good", "winner": "good"}.get(status, "bad")
    return tag(
        "span", status, style=f"badge {'' if status in ('unfinished', 'stopped', 'skipped') else tone}"
    )


def heading(title: str, record: Record, facts: Mapping[str, str]) -> Html:
    """What the folder holds and how it ended."""
    known = [tag("span", f"{label} ", tag("b", text)) for label, text in facts.items() if text != MISSING]
    parts = [tag("h1", title, " ", badge(record.status)), tag("p", *known, style="facts")]
    if not record.summary:
        parts.append(tag("p", "It is still going, or was killed. This is what it has written so far."))
    if error := record.summary.get("error"):
        parts.append(tag("pre", str(error), style="error"))
    if isinstance(counts := record.summary.get("counts"), dict):
        named = (
            tag("span", f"{name} ".replace("_", " "), tag("b", figure(each))) for name, each in counts.items()
        )
        parts.append(tag("p", *named, style="facts"))
    if isinstance(warnings := record.summary.get("warnings"), list):
        parts += [tag("p", f"Warning: {each}", style="warning") for each in warnings]
    return tag("header", *parts)


def card(question: str, answer: str, detail: str) -> Html:
    return tag("div", tag("small", question), tag("strong", answer), tag("span", detail), style="card")


def cards(*each: Html) -> Html:
    return tag("div", *each, style="cards")


def section(title: str, *content: Html) -> Html:
    """Nothing, if it would be empty."""
    return tag("section", tag("h2", title), *content) if any(content) else Html()


def grid(*charts: Html) -> Html:
    return tag("div", *charts, style="grid") if any(charts) else Html()


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    if not rows:
        return Html()
    head = tag("tr", *(tag("th", column) for column in columns))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), style="table")


def config_table(record: Record) -> Html:
    rows = [[key, setting(value)] for key, value in record.config.items()]
    return tag("details", tag("summary", "Config"), table(["key", "value"], rows)) if rows else Html()
