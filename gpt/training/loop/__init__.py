"""The loop, one step of it, and what watches them."""
