"""One file's chapters, without a question."""

import os

from magus.agents.chapters import ChapterWriter, numbered, title_roles
from magus.agents.roles import TEXT_ROLES
from magus.pipeline.chapters import Chapter, outline
from magus.pipeline.trace import RequestTrace
from magus.profile import SearchSettings
from magus.service import Service
from magus_runtime.concurrency import in_own_thread
from magus_runtime.media import MediaPath, media_kind
from magus_runtime.media.files import unreadable

__all__ = ["Chapter", "read_chapters"]


async def read_chapters(
    service: Service, path: MediaPath, settings: SearchSettings, trace: RequestTrace
) -> list[Chapter]:
    """Those that a question would get. If slides title them all, no main model is loaded."""
    if (kind := await in_own_thread(media_kind, path)) in ("image", "document"):
        raise unreadable(path, f"its kind is {kind}; name a video, a sound or subtitles")
    recording = await in_own_thread(service.open_recording, path, settings, trace)
    recording.is_long = recording.duration_s > service.profile.long_video.over_s
    chapters = await in_own_thread(lambda: outline(recording, service.indexer, trace))
    trace.warn(*recording.source.warnings)
    if all(chapter.title for chapter in chapters):
        return chapters
    if not (recording.frames or recording.cues):
        trace.warn(f"{os.fspath(path)!r} has no clear speech to take titles from")
        return numbered(chapters)

    agents = service.profile.long_video.agents
    reader, viewer = title_roles(recording, agents)
    roles = {reader, viewer} if recording.frames else {reader}
    is_local = not roles <= service.profile.remote_roles.keys()
    model, perception, _ = await in_own_thread(service.models, (), is_local)
    session = model.session()
    session.usage.remote_calls_left = settings.max_remote_calls
    session.text_roles = TEXT_ROLES
    session.unscored_roles = roles
    trace.warn(*model.warnings, *session.set_thinking(None))
    writer = ChapterWriter(session, perception, settings, trace, agents)
    return await writer.titled(recording, chapters)
