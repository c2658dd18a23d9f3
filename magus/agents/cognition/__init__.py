"""The Cognition phase of the MAGUS paper (section 3.1), and the Speaker that ends a request."""

from magus.agents.cognition.plan import Plan, plain_plan
from magus.agents.cognition.planner import make_plan, warm_up
from magus.agents.cognition.speaker import speak

__all__ = ["Plan", "make_plan", "plain_plan", "speak", "warm_up"]
