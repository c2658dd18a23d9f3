"""Ears for a model that has none: Whisper for speech, and CLAP for other sound."""
