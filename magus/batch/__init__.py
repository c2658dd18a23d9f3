"""`magus batch`: many questions at once, resumable."""
