"""Callbacks that show a run's progress."""
