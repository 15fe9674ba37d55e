"""Tries a target's alternative schedules on copies of a call, and keeps the winners in a file."""

VARIABLE = "TILEWRIGHT_TUNING"
# For one kernel. What is under way at a deadline is finished, which this leaves room for within 20 s.
BUDGET_SECONDS = 14.0
