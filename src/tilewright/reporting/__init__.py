"""Findings, explanations, profiles and timelines, as plain records and as text. It needs no NumPy."""
