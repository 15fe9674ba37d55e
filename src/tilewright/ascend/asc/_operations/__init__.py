"""The instructions."""
