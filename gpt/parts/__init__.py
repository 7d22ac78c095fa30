"""The user's own parts: their files, their options, and whether they can be trained."""
