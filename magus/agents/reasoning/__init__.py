"""Answering a question: the plain answer, and what may replace it."""
