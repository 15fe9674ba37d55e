"""Differential fuzzing. `make fuzz` is the long run, and `test_random_programs.py` the short one."""
