"""Saving, resuming and tracking."""
