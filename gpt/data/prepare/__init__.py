"""How text, and other tools' tokens, become a dataset."""
