"""Models of when a chip would do the work of a launch. docs/timeline.md describes them."""

from tilewright.interpreter.timing.pipes import pipe_timeline
from tilewright.interpreter.timing.tiles import tile_timeline

__all__ = ["pipe_timeline", "tile_timeline"]
