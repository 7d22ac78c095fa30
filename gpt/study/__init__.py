"""Arms times seeds: design a study, run it, and say what it shows."""
