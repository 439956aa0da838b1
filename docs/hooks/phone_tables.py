"""Gives each cell of a wide table its column's heading, which site.css shows on a phone."""

import itertools
import re
from typing import Any

_FEWEST_COLUMNS = 3  # a narrower table fits a phone as it is


def on_page_content(html: str, **_: Any) -> str:
    return re.sub(r"<table>.*?</table>", _with_labels, html, flags=re.DOTALL)


def _with_labels(table: re.Match[str]) -> str:
    headings = re.findall(r"<th(?: [^>]*)?>(.*?)</th>", table[0], re.DOTALL)
    if len(headings) < _FEWEST_COLUMNS:
        return table[0]
    labels = itertools.cycle(re.sub("<.*?>", "", text).replace('"', "&quot;") for text in headings)
    return re.sub(r"<td\b", lambda _: f'<td data-label="{next(labels)}"', table[0])
