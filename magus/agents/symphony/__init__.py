"""Symphony: five agents that answer a question about long recordings, with time ranges."""

from magus.agents.symphony.search import Symphony

__all__ = ["Symphony"]
