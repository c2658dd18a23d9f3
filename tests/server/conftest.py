import numpy as np
import pytest
from PIL import Image

from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.auxiliary.speech.whisper import Heard, Whisper
from magus_runtime.media.clips import Cue
from tests.helpers import colour_sense, printed, videos
from tests.helpers.serving import served

LINES = [(2, 5, "Welcome aboard."), (59, 62, "The meadow (a.k.a. lawn) is mown on Fridays.")]
LINES += [(66, 70, "The harbour freezes in winter.")]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """A folder with a file of each kind. `story.webm` is long, and its subtitles are `LINES`."""
    folder = tmp_path_factory.mktemp("shelf")
    frames = videos.scenes(("grey", 58), ("green", 6), ("blue", 10), rate_hz=2)
    silent = videos.write(folder / "silent.webm", frames, "libvpx-vp9")
    cues = videos.srt(*LINES)
    (folder / "story.srt").write_text(cues)
    (folder / "story.vtt").write_text("WEBVTT\n\n" + cues.replace(",", "."))
    videos.with_subtitle_track(silent, folder / "story.vtt", folder / "story.webm")
    videos.write(folder / "old.avi", videos.scenes(("red", 2), ("yellow", 2)), "mpeg4")
    noise = np.random.default_rng(0).normal(0, 0.1, 16_000 * 10)
    videos.with_sound_tracks(folder / "memo.mka", (noise, "eng"))
    Image.fromarray(videos.picture("pink")).save(folder / "phone.heic")
    printed.pdf(folder / "manual.pdf", printed.manual(20, p15=["The valve opens at 7.5 bar"]))
    return folder


@pytest.fixture(scope="module")
def _library_server(profile_in, tmp_path_factory, tiny_siglip, hearing_keys):
    folder = tmp_path_factory.mktemp("server")
    keys = {"long_video__retrieval": tiny_siglip, "image__name": folder / "no-painter"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGUS_CACHE", str(folder / "cache"))
        colour_sense.teach_retrieval(patch)
        patch.setattr(Embedder, "logit_scale", 100)  # as a trained model has
        patch.setattr(
            Embedder, "log_odds", lambda _, frame, text: float(frame.float() @ text) * 20 - 10
        )
        patch.setattr(Whisper, "hear", lambda *_: Heard([Cue(1, 2, "Buy oat milk.")], "en", []))
        with served(profile_in(folder)(**hearing_keys, **keys, expansion="auto")) as server:
            yield server


@pytest.fixture
def library_server(_library_server):
    """One for a module, with no uploads. It knows colours, and cannot make pictures."""
    yield _library_server
    for file in _library_server.client.files.list():
        _library_server.client.files.delete(file.id)
