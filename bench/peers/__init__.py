"""Other runtimes, given the same work as magus and their own best settings."""
