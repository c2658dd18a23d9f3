"""`magus eval`: how right."""
