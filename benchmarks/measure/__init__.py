"""Compiles, checks and times a case. Nothing here knows the suites."""
