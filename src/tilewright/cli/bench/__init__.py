"""`tilewright bench`: the operators beside a copy and their peers, in one run."""

from tilewright.cli.bench.command import bench

__all__ = ["bench"]
