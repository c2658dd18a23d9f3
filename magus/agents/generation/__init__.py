"""The generation search of the MAGUS paper, and the agents that it calls."""
