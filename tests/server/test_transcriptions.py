"""/v1/audio/transcriptions, through the official client."""

import json
import threading
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose

from bench.serving.launch import wait_for
from magus import open_media
from magus.agents.replies import words_of
from magus_runtime.auxiliary.speech import vad
from magus_runtime.auxiliary.speech.whisper import CueScores, Heard, Whisper
from magus_runtime.concurrency import check_cancelled
from magus_runtime.media.clips import Cue
from tests.helpers import videos
from tests.helpers.serving import BASE, served, user
from tests.server.test_fairness import FORM, begin

ROUTE = "/v1/audio/transcriptions"
CUES = [Cue(1, 2.5, "Salt & <pepper> at 0."), Cue(21, 22.5, "Salt & <pepper> at 20.")]
TEXT = " ".join(cue.text for cue in CUES)


def noise(length_s, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, 16_000 * length_s)


@pytest.fixture(scope="module")
def memo(tmp_path_factory):
    """It is heard in two windows."""
    path = tmp_path_factory.mktemp("memo") / "memo.mka"
    videos.with_sound_tracks(path, (noise(40), "eng"))
    return path


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory, hearing_keys):
    folder = tmp_path_factory.mktemp("server")
    limits = {"serve__max_running": 2, "serve__max_queued": 0, "serve__max_body_mib": 4}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGUS_CACHE", str(folder / "cache"))
        with served(profile_in(folder)(**hearing_keys, **limits)) as server:
            server.cache = folder / "cache"
            yield server


@pytest.fixture
def languages(monkeypatch):
    """Those that a scripted Whisper was told, one for each window."""
    told = []

    def hear(_, window, language, __, scores, prompt):
        told.append(language)
        at = round(window.start_s)
        cue = Cue(at + 1, at + 2.5, f"Salt & <pepper> at {at}.")
        scores[cue] = CueScores([at], -0.1, 1.0, 0.0)
        return Heard([cue], language or "fr", [])

    monkeypatch.setattr(vad, "_voiced", lambda _: [])
    monkeypatch.setattr(Whisper, "hear", hear)
    return told


def transcribed(server, file, **fields):
    return server.client.audio.transcriptions.create(file=file, **{"model": "magus"} | fields)


@pytest.mark.slow
def test_real_speech_is_transcribed(server, shared_data):
    folder = shared_data / "data/audio"
    rows = map(json.loads, (folder / "clips.jsonl").read_text().splitlines())
    row = next(row for row in rows if len(row.get("transcript", "")) > 80)
    reply = transcribed(server, folder / row["file"], response_format="verbose_json")
    said = set(words_of(row["transcript"]))
    assert len(said & set(words_of(reply.text))) > 0.7 * len(said)
    assert reply.language == "english"
    for segment in reply.segments:  # scores that were one token off would be far lower
        assert (-1 < segment.avg_logprob < 0, 0 < segment.no_speech_prob < 0.5) == (True, True)


@pytest.mark.slow
def test_the_end_of_a_prompt_guides_the_spelling(server, shared_data):
    speech, names = shared_data / "data/audio/LJ001-0007.wav", "Guttenburg Bible, moveable type."
    assert "Guttenburg" not in transcribed(server, speech).text
    prompt = "<|endoftext|> " * 50 + "It was a talk on the history of books. " * 30 + names
    assert "Guttenburg" in transcribed(server, speech, prompt=prompt).text


def test_every_format_has_the_same_words_and_times(server, memo, languages, tmp_path):
    plain = transcribed(server, memo, model="whisper-1", temperature=0, prompt="")
    assert (plain.text, plain.usage.seconds, plain.magus) == (TEXT, 40, {"warnings": []})
    assert transcribed(server, memo, response_format="text") == TEXT + "\n"
    full = transcribed(
        server, memo, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert [(each.start, each.end, each.text) for each in full.segments] == CUES
    TranscriptionVerbose.model_validate(full.to_dict())
    assert (full.text, full.language, round(full.duration)) == (TEXT, "french", 40)
    for form in "srt", "vtt":
        (path := tmp_path / f"a.{form}").write_text(transcribed(server, memo, response_format=form))
        assert [cue[:2] for cue in open_media(path).cues] == [cue[:2] for cue in CUES]
    assert open_media(path).cues == CUES
    assert 'magus_request_seconds_count{model="speech"}' in server.http.get("/metrics").text


def test_a_language_is_taken_in_any_spelling(server, memo, languages):
    for language in "de-AT", "German", "auto", "":
        transcribed(server, memo, language=language)
    assert languages == ["de"] * 4 + [None] * 4


def test_a_stream_adds_up_to_the_text_with_one_track_or_two(server, memo, languages, tmp_path):
    videos.with_sound_tracks(two := tmp_path / "two.mka", (noise(10), "eng"), (noise(40), "eng"))
    for path, num_deltas in (memo, 2), (two, 1):
        *deltas, done = transcribed(server, path, stream=True)
        assert ("".join(each.delta for each in deltas), len(deltas)) == (TEXT, num_deltas)
        assert (done.type, done.text) == ("transcript.text.done", TEXT)


def test_speech_is_heard_anew_and_nothing_is_kept(server, memo, languages, tmp_path):
    def stored():
        return {path for path in server.cache.rglob("*") if path.name not in ("lock", "uploads")}

    (cues := tmp_path / "a.srt").write_text(videos.srt((1, 2, "Only a subtitle.")))
    videos.with_subtitle_track(memo, cues, subtitled := tmp_path / "subtitled.mkv")
    before = stored()
    assert [transcribed(server, subtitled).text for _ in range(2)] == [TEXT] * 2
    assert (len(languages), stored()) == (4, before)


def test_warnings_name_the_clients_file_in_every_format(server, memo, languages):
    half = "réunion.mka", memo.read_bytes()[: memo.stat().st_size // 2]
    (warning,) = transcribed(server, half).magus["warnings"]
    response = server.http.post(ROUTE, files={"file": half}, data={"response_format": "srt"})
    assert json.loads(response.headers["X-Magus-Warnings"]) == [warning]
    assert warning.startswith("'réunion.mka'")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": "Names. " * 600}, "prompt"),
        ({"temperature": 0.5}, "temperature"),
        ({"language": "Elvish"}, "language"),
        ({"include": ["logprobs"]}, "include"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"model": "gpt-4o-transcribe-diarize"}, "model"),
    ],
)
def test_what_is_not_built_is_refused_by_name(server, memo, languages, fields, param):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refusal:
        transcribed(server, memo, **fields)
    assert (refusal.value.param, languages) == (param, [])


def test_a_file_without_sound_or_past_the_limit_is_refused(server, photos, tmp_path):
    silent = videos.write(tmp_path / "silent.avi", videos.scenes(("red", 1)), "mpeg4")
    for file, cause in [
        (photos[0], "'0.png'.*no sound"),
        (silent, "'silent.avi'.*no sound"),
        (("empty.wav", b""), "'empty.wav'.*is empty"),
        (("notes.mp3", b"hello"), "cannot read 'notes.mp3'"),
        (("large.wav", bytes(5 * 2**20)), "max_body_mib"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause):
            transcribed(server, file)
    assert "multipart" in server.http.post(ROUTE, json={"file": "a"}).text
    assert "field 'file'" in server.http.post(ROUTE, files={"audio": b"a"}).text
    assert server.gateway.uploads.stored() == []


def test_it_holds_a_place_only_while_its_client_waits(server, memo, languages, monkeypatch):
    hearing, stopped = threading.Semaphore(0), []

    def hear(*_):
        hearing.release()
        try:
            wait_for(check_cancelled)
        finally:
            stopped.append(True)

    monkeypatch.setattr(Whisper, "hear", hear)
    opening = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body, hello = opening + memo.read_bytes() + b"\r\n--b--\r\n", BASE | {"messages": [user("Hi")]}
    with ExitStack() as stack:
        for _ in range(2):
            begin(stack, server, ROUTE, FORM, opening, len(body))  # an idle body holds none
            begin(stack, server, ROUTE, FORM, body, len(body))
            assert hearing.acquire(timeout=60)
        with pytest.raises(openai.RateLimitError):
            server.chat(**hello)
    wait_for(lambda: len(stopped) == 2 and not server.gateway._num_admitted)
    assert (bool(server.chat(**hello).choices), server.gateway.uploads.stored()) == (True, [])
