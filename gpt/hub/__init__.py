"""Hugging Face: export a model, write its card, and upload it."""
