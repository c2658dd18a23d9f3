"""Preprocessing, one module for each family. Each gives what its stock processor does."""
