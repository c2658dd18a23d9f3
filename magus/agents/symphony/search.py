"""One request's use of Symphony: indexing its long recordings, then asking about them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from magus.agents.chapters import ChapterWriter, listing
from magus.agents.policy import model_leads
from magus.agents.symphony.chapters import moments_of
from magus.agents.symphony.context import QuestionContext
from magus.agents.symphony.frame_budget import FrameBudget
from magus.agents.symphony.guided.search import guided_search
from magus.agents.symphony.planning import Planning
from magus.agents.symphony.retrieval import Retrieval
from magus.pipeline.perception import Perception
from magus.pipeline.recording import InputRecording
from magus.pipeline.step_inputs import SearchResult, StepInputs
from magus.pipeline.trace import RequestTrace
from magus.profile import LongVideoSettings, SearchSettings
from magus.result import Node
from magus_runtime.concurrency import in_own_thread
from magus_runtime.index.indexer import Indexer
from magus_runtime.llm.local import LocalModel, ModelSession


@dataclass
class Symphony:
    model: LocalModel
    perception: Perception
    indexer: Indexer
    settings: LongVideoSettings
    trace: RequestTrace

    async def index(self, recordings: Sequence[InputRecording]) -> None:
        """The long ones, off the request's clock. Cancelling keeps the finished parts."""
        with self.trace.paused():
            for recording in (recording for recording in recordings if recording.is_long):
                await in_own_thread(recording.index, self.indexer, self.trace)

    async def chapters(
        self, session: ModelSession, search: SearchSettings, recordings: Sequence[InputRecording]
    ) -> SearchResult:
        """Of whole recordings, when the plan asks for nothing else."""
        writer = ChapterWriter(session, self.perception, search, self.trace, self.settings.agents)
        played = [each for each in recordings if each.source.kind != "subtitles"] or recordings
        found = {each: await writer.chapters(each, self.indexer) for each in played}
        node = Node(0, ["chapters"], None, 1.0, listing(found), {})
        self.trace.announce("node", {"id": 0} | asdict(node))
        evidence = [moment.evidence(1.0) for moment in moments_of(found)]
        return SearchResult([node], [[]], 0, "unjudged", evidence)

    async def answer(
        self,
        session: ModelSession,
        search: SearchSettings,
        text: str,
        choices: Sequence[str] | None,
        answers: Sequence[str],
        inputs: StepInputs,
        expires_at: float | None,
    ) -> SearchResult:
        """`answers` are the choices, or else yes and no if the words suggest no more."""
        settings, trace = self.settings, self.trace
        recordings = [recording for recording in inputs.recordings if recording.is_indexed]
        budget = math.inf if settings.full_scan else settings.frame_budget
        leads = model_leads(self.model, search, "planning")
        context = QuestionContext(
            model=session,
            perception=self.perception,
            trace=trace,
            search=search,
            settings=settings,
            text=text.strip(),
            choices=choices,
            answers=choices or () if leads else answers,
            history=inputs.history,
            short_media=inputs.new_parts,
            recordings=recordings,
            indexer=self.indexer,
            chapter_writer=ChapterWriter(session, self.perception, search, trace, settings.agents),
            frame_budget=FrameBudget(self.model, self.perception.max_stills(), budget),
            expires_at=expires_at,
        )
        retrieval = Retrieval(context, self.indexer.embedder)
        searched = await (
            Planning(context, retrieval).run() if leads else guided_search(context, retrieval)
        )
        for video in (recording.source for recording in recordings if recording.frames):
            trace.backends["video"] = video.backend
            trace.warn(*video.warnings)
        return searched
