"""A time in a question says where to look first. It never shuts out the rest of the recording."""

from contextlib import suppress
from dataclasses import replace

from magus.agents.symphony.context import QuestionContext
from magus.agents.symphony.guided.caption import Caption
from magus.agents.symphony.guided.context import GuidedContext
from magus.agents.symphony.guided.planning import Planning
from magus.agents.symphony.guided.question_form import form_of
from magus.agents.symphony.guided.slides import slide_window
from magus.agents.symphony.guided.times import named_windows
from magus.agents.symphony.guided.wants import want_of
from magus.agents.symphony.retrieval import Retrieval
from magus.pipeline.step_inputs import SearchResult
from magus_runtime.concurrency import in_thread
from magus_runtime.llm.client import PromptTooLongError, RemoteError
from magus_runtime.media.clips import clock


async def guided_search(shared: QuestionContext, retrieval: Retrieval) -> SearchResult:
    whole = GuidedContext(**vars(shared), form=form_of(shared.text))
    with whole.trace.timing("long video: planning"):
        whole.want = await want_of(whole)
    if (named := await _at_the_named_time(whole)) is None:
        return await Planning(whole, retrieval).run()

    trace, earlier = whole.trace, whole.trace.warnings
    there = await Planning(named, retrieval).run()
    # "No" is the right answer about a time at which the thing is absent.
    can_widen = whole.form.has_subject and not whole.is_yes_or_no and not whole.is_late
    if there.stop not in ("absent", "doubted") or not can_widen:
        return there
    doubts, trace.warnings = trace.warnings, earlier
    with suppress(RemoteError, PromptTooLongError):  # no reason to lose the first answer
        elsewhere = await Planning(whole, retrieval, there.nodes).run()
        if elsewhere.stop == "accepted":
            trace.warn("the time in the question gave no answer, so the rest was searched too")
            return elsewhere
        there = there._replace(nodes=elsewhere.nodes, media=elsewhere.media)
    trace.warnings = doubts
    return there


async def _at_the_named_time(whole: GuidedContext) -> GuidedContext | None:
    if slide := await slide_window(whole):
        return replace(whole, window=slide)
    if not (windows := named_windows(whole.text)):
        return None
    named, trace = replace(whole, window=windows[0]), whole.trace
    if await in_thread(Caption(whole).answers_better_than, Caption(named)):
        return None
    if not named.spans:
        longest_s = max(recording.duration_s for recording in whole.recordings)
        trace.warn(f"the time in the question is past the end, {clock(longest_s)}")
        return None
    if len(windows) > 1:
        trace.warn("only the first time in the question was used; ask about one at a time")
    return named
