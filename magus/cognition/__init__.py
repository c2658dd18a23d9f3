"""The Cognition phase of the MAGUS paper (section 3.1), and the Speaker that ends a request."""

from magus.cognition.agents import make_plan, warm_up
from magus.cognition.plan import Plan, plain_plan
from magus.cognition.speaker import speak

__all__ = ["Plan", "make_plan", "plain_plan", "speak", "warm_up"]
