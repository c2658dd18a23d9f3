"""The client that agents call: messages, local and remote models, and constraints."""
