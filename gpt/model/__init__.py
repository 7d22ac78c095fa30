"""The network, its initial weights, its loss and its weights file."""
