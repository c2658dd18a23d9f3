"""What the reasoning agents are told. Each expert's instruction is in `actions.py`."""

# The Answer agent has no instruction of its own unless roles come first, as in the paper.
ANSWER = "You answer questions accurately."
SELECTOR = "Which of these experts would help most with the question?"
SUMMARIZER = "Weigh the experts' notes and answer the question."
GENERATED = "This was generated for comparison, and is not the original:"
REDRAWING = "a sharp, clear, detailed picture"  # the visual augmenter has no agent to prompt it
