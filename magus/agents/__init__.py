"""Coroutines over `generate` and `choose`."""
