"""From media to what the main model is shown."""
