"""The page of `tilewright bench`."""

from __future__ import annotations

from typing import Any

from rich.table import Table
from rich.text import Text

from tilewright.cli.bench import report
from tilewright.cli.pages import charts
from tilewright.cli.pages.render import render
from tilewright.cli.pages.speed_chart import speed_chart


def page(data: dict[str, Any]) -> str:
    rows, matmuls = report.kinds(data)
    generations = [
        {**result, "op": result["model"], "shape": [result["new_tokens"]]} for result in data["generate"]
    ]
    wanted = [
        ("Speed over the fastest peer", rows, "speedup"),
        ("Speed over that of a copy of as many bytes", rows, "share_of_copy"),
        ("Matmuls: speed over the fastest peer", matmuls, "speedup"),
        ("Forward and backward: speed over the fastest peer", data["backward"], "speedup"),
        ("Generating tokens: speed over the stock model", generations, "speedup"),
    ]
    return render(
        "bench.html",
        program="",
        summary=report.machine_line(data),
        remarks=report.remarks(data),
        charts=[(title, speed_chart(own, key, charts.inline)) for title, own, key in wanted if own],
        tables=list(map(_cells, report.tables(data))),
    )


def _cells(table: Table) -> list[tuple[str, ...]]:
    """The headings, and then the rows."""
    columns = ([column.header, *column.cells] for column in table.columns)
    return list(
        zip(*([Text.from_markup(str(cell)).plain for cell in column] for column in columns), strict=True)
    )
