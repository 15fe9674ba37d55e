"""Draws the README's chart from a benchmark's results. It needs the `report` extra.

tilewright bench --op suite --json > suite.json
python tools/bench_chart.py suite.json docs/speed.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from tilewright.cli.pages import charts
from tilewright.cli.pages.speed_chart import speed_chart

PEERS = {"eager": "PyTorch eager", "compile": "torch.compile", "numpy": "NumPy"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="what `tilewright bench --json` printed")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    try:
        data = json.loads(arguments.results.read_text())
        results, machine = [result for result in data["results"] if result["gflops"] is None], data["machine"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} does not hold a benchmark's results: {error!r}")
    if not results:
        parser.error(f"{arguments.results} has no operators apart from matmuls")

    timed = dict.fromkeys(name for result in results for name in result["microseconds"])
    peers = [PEERS.get(name, name) for name in timed if name not in ("tilewright", "copy", "read")]
    title = f"Speed over {'the faster of ' * (len(peers) > 1)}{' and '.join(peers)}"
    note = ", ".join(f"{name}: {value}" for name, value in machine.items())
    arguments.chart.write_text(
        speed_chart(results, "speedup", charts.svg, title, note) + "\n", encoding="utf-8"
    )


if __name__ == "__main__":
    main()
