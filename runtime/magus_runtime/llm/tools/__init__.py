"""Function calling: telling a model of tools, and holding its calls to their schemas."""
