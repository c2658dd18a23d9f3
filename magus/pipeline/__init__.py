"""One request, from its inputs to its result."""
