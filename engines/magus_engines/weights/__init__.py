"""Checkpoints and their quantised formats."""
