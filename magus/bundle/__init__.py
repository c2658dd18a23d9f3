"""Bundles: a profile with its models and engines, in a folder that needs no network."""
