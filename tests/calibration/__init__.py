"""Holds the PTX executor to code that is right on hardware. `make calibrate` runs these files."""
