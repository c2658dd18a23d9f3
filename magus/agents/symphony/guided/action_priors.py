"""What a question's form suggests doing.

A small model picks the right tool for only four questions in five. These log odds are added to its
own, so a model that is sure still decides.
"""

from magus.agents.symphony.guided.context import GuidedContext

ActionPriors = dict[str, float]  # by action

_STRONG, _WEAK = 3.5, 1.5


def action_priors(
    context: GuidedContext, is_in_transcript: bool, is_on_a_slide: bool
) -> tuple[ActionPriors, ActionPriors]:
    """For the first action, and for all later ones."""
    form, is_of_one_thing = context.form, context.wants_showings or context.want == "sign"
    may_be_spoken = form.asks_a_name or (is_in_transcript and not form.is_of_sight)
    is_spoken = form.is_of_speech or (may_be_spoken and not is_on_a_slide)
    is_spoken &= context.want != "sign"
    is_broad = form.is_broad and not context.is_instant
    first = {
        "compare": _STRONG if form.compares and not is_of_one_thing else -2 * _STRONG,
        "overview": -2 * _STRONG if is_of_one_thing else _STRONG if is_broad else -_WEAK,
        "listen": _STRONG + _WEAK if is_spoken else -_STRONG,
    }
    # A second search costs tens of frames, and the transcript next to nothing.
    later = {"answer": 2 * _WEAK, "search": -_WEAK, "listen": -_WEAK if form.is_of_sight else _WEAK}
    if form.is_of_speech and form.is_of_sight:
        later["look"] = 2 * _STRONG
    return first, later
