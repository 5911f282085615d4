"""Loops over time in one kernel."""
