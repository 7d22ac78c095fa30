"""Use a model: load it, measure its loss, sample from it."""
