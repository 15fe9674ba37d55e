"""The page of `tilewright explain`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.cli.pages.listing import side_by_side
from tilewright.cli.pages.render import render
from tilewright.reporting import explanation_words
from tilewright.reporting.explanation import Explanation


def page(program: str, summary: str, explanations: Sequence[Explanation]) -> str:
    return render("explain.html", program=program, summary=summary, **compilations(explanations))


def compilations(explanations: Sequence[Explanation]) -> dict[str, Any]:
    """What `compilations.html` needs."""
    return {"explanations": explanations, "words": explanation_words, "side_by_side": side_by_side}
