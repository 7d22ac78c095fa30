"""Tokenizers, token files and batches. Nothing here imports torch."""
