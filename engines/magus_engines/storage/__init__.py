"""The caches on disk."""
