"""One request's use of Symphony: indexing its long recordings, then asking about them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from magus.agents.symphony.context import Inquiry
from magus.agents.symphony.frame_budget import Stills
from magus.agents.symphony.planning import Planning
from magus.agents.symphony.question_form import form_of
from magus.agents.symphony.times import named_windows
from magus.pipeline.perception import Perception
from magus.pipeline.recording import Footage
from magus.pipeline.step_inputs import Scene, Searched
from magus.pipeline.trace import Journal
from magus.profile import LongVideoSettings, SearchSettings
from magus_runtime.concurrency import in_own_thread
from magus_runtime.index.indexer import Indexer
from magus_runtime.llm.local import LocalModel, Request
from magus_runtime.media.clips import clock


@dataclass
class Symphony:
    model: LocalModel
    perception: Perception
    indexer: Indexer
    settings: LongVideoSettings
    journal: Journal

    async def index(self, footage: Sequence[Footage]) -> None:
        """The long ones, off the request's clock. Cancelling keeps the finished parts."""
        with self.journal.paused():
            for recording in (recording for recording in footage if recording.is_long):
                await in_own_thread(recording.index, self.indexer, self.journal)

    async def answer(
        self,
        request: Request,
        search: SearchSettings,
        text: str,
        choices: Sequence[str] | None,
        answers: Sequence[str],
        scene: Scene,
        expires_at: float | None,
    ) -> Searched:
        settings, journal = self.settings, self.journal
        footage = [recording for recording in scene.footage if recording.is_indexed]
        longest_s = max(recording.duration_s for recording in footage)
        windows = named_windows(text)
        window = windows[0] if windows else None
        if len(windows) > 1:
            journal.warn("only the first time in the question was used; ask about one at a time")
        if window and not window.within(longest_s):
            journal.warn(f"the time in the question is past the end, {clock(longest_s)}")
            window = None
        budget = math.inf if settings.full_scan else settings.frame_budget
        stills = Stills(self.model, self.perception.max_stills(), budget)
        inquiry = Inquiry(
            model=request,
            senses=self.perception,
            journal=journal,
            search=search,
            settings=settings,
            text=text.strip(),
            form=form_of(text),
            choices=choices,
            answers=answers,
            history=scene.history,
            context=scene.new_parts,
            footage=footage,
            stills=stills,
            window=window,
            expires_at=expires_at,
        )
        searched = await Planning(inquiry, self.indexer.embedder).run()
        for video in (recording.source for recording in footage if recording.frames):
            journal.backends["video"] = video.backend
            journal.warn(*video.warnings)
        return searched
