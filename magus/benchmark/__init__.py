"""`magus bench`: how fast."""
