"""A module for each model family. `registry.py` finds them."""
