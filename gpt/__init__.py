"""Pretrain GPT-2-small-class models, and find out whether a change helped."""

__version__ = "0.1.0"
