"""Models that work beside the main one."""
