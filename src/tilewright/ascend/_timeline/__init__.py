"""Models of when a chip would do the work of a launch. docs/timeline.md describes them."""
