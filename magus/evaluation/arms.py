"""The ways of answering that the papers compare, as changes to a profile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from magus.pipeline.request import Effort
from magus.profile import Profile


@dataclass(frozen=True)
class Arm:
    search: Mapping[str, Any] = field(default_factory=dict)
    long_video: Mapping[str, Any] = field(default_factory=dict)
    effort: Effort = "searched"

    def applied_to(self, profile: Profile) -> Profile:
        return profile.with_sections(search=self.search, long_video=self.long_video)


_WHOLE = {"over_s": 1e9}  # no recording is long, so the model sees evenly spaced frames of each
_BASE = Arm({"threshold": 0, "task": "answer"}, _WHOLE)


def _with_agents(*agents: str) -> Arm:
    return Arm(long_video={"agents": ["grounding", *agents]})


MAGUS = {"base": _BASE, "search": Arm(long_video=_WHOLE)}
AS_SERVED = {"base": _BASE, "search": Arm()}  # a long recording goes to Symphony
# The paper's table 4, which adds one agent at a time and always has Grounding.
SYMPHONY = {
    "base": _BASE,
    "planning": _with_agents(),
    "planning+caption": _with_agents("caption"),
    "planning+caption+perception": _with_agents("caption", "perception"),
    "symphony": Arm(),
}
GENERATION = {"base": Arm(effort="given"), "extended": Arm(effort="extended"), "search": Arm()}
PLANNING = {"plan": Arm({"plan_only": True})}
