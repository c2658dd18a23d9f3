"""`magus doctor`: what is installed and in the way, and whether it computes right."""
