"""Helpers around torch and the model libraries."""
