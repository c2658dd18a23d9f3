"""Voice detection and transcription."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch

from magus import InputError, open_media
from magus.agents.replies import words_of
from magus.pipeline.sidecars import subtitles_beside
from magus_kernels.native import instruction_sets
from magus_runtime.auxiliary.model_pool import ModelPool
from magus_runtime.auxiliary.speech import vad
from magus_runtime.auxiliary.speech.decoding import GreedyDecoder
from magus_runtime.auxiliary.speech.transcription import transcribe
from magus_runtime.auxiliary.speech.vad import RATE_HZ, SpeechWindow
from magus_runtime.auxiliary.speech.whisper import Heard, Whisper, language_code
from magus_runtime.core.memory_budget import MemoryBudget
from magus_runtime.media.clips import Cue
from tests.helpers import videos
from tests.helpers.serving import BASE, served, user

CPU = torch.device("cpu")


def hiss(length_s, level=1e-4):
    return np.random.default_rng(0).normal(0, level, round(length_s * RATE_HZ)).astype(np.float32)


@pytest.fixture(scope="module")
def sentences(shared_data):
    """Samples, and their words."""
    folder = shared_data / "data/audio"
    rows = map(json.loads, (folder / "clips.jsonl").read_text().splitlines())
    spoken = (row for row in rows if "transcript" in row)
    return [
        (open_media(folder / row["file"]).waveform(RATE_HZ), set(words_of(row["transcript"])))
        for row in spoken
    ]


@pytest.fixture(scope="module")
def whisper():
    with closing(ModelPool(MemoryBudget.of(CPU, None))) as model_pool:
        yield Whisper("openai/whisper-tiny", model_pool, CPU, is_native=bool(instruction_sets()))


def heard_in(whisper, *tracks, language=None):
    return transcribe(([t] for t in tracks), lambda w, last: whisper.hear(w, language, last))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_detector_equals_sileros_own_and_leaves_the_threads_alone():
    num_threads, times = torch.get_num_threads(), np.arange(30_001) / RATE_HZ
    vowel = sum(
        np.sin(2 * np.pi * k * 130 * (times + 0.01 * np.sin(9 * times))) / k for k in range(1, 20)
    )
    sound = np.float32(0.1 * vowel * np.sin(7 * times).clip(0))
    found = vad.voice_probabilities(sound)
    wanted = vad._silero().load_silero_vad().audio_forward(torch.from_numpy(sound)[None], RATE_HZ)
    torch.testing.assert_close(found, wanted[0], atol=1e-4, rtol=0)
    assert (wanted.max() > 10 * wanted.min(), torch.get_num_threads()) == (True, num_threads)


@pytest.mark.parametrize("seed", range(4))
def test_windows_hold_each_voice_once_however_soft_and_however_cut(sentences, seed):
    rng, pieces, middles = np.random.default_rng(seed), [], []
    for index in rng.integers(len(sentences), size=30):
        pieces += [
            hiss(rng.choice([0, 0.5, 3, 20]), 1e-5),
            sentences[index][0] * rng.choice([1, 0.01]),
        ]
        loudest = np.abs(pieces[-1]).argmax()
        middles.append(sum(map(len, pieces[:-1])) + loudest)
    sound = np.concatenate(pieces, dtype=np.float32)
    whole, cut = (list(vad.windows(np.array_split(sound, count))) for count in (1, 37))
    assert [(w.start_s, w.voiced) for w in whole] == [(w.start_s, w.voiced) for w in cut]
    times_heard = np.zeros(len(sound), int)
    for start_s, samples, _ in whole:
        assert len(samples) <= 30 * RATE_HZ
        times_heard[round(start_s * RATE_HZ) :][: len(samples)] += 1
    assert (times_heard.max(), times_heard[middles].min()) == (1, 1)


def test_soft_and_late_sentences_are_heard_at_their_times(whisper, sentences):
    starts_s, sound = (13, 26.5, 55), hiss(66, 2e-5)
    for start_s, gain, (samples, _) in zip(starts_s, (1, 0.02, 0.003), sentences[2:], strict=False):
        sound[round(start_s * RATE_HZ) :][: len(samples)] += gain * samples
    cues, warnings = heard_in(whisper, sound)
    for start_s, (samples, said) in zip(starts_s, sentences[2:], strict=False):
        own = [cue for cue in cues if -1 < cue.start_s - start_s < len(samples) / RATE_HZ]
        assert len(said & set(words_of(" ".join(cue.text for cue in own)))) > 0.7 * len(said)
        assert own[0].start_s == pytest.approx(start_s, abs=0.6)
    assert warnings == []


def test_a_skipped_voice_is_tried_again_and_then_named(whisper, monkeypatch):
    def cues(segments, window):
        start_s = window.start_s
        return {Cue(start_s, start_s + 3, f"from {start_s:g}"): None} if start_s < 110 else {}

    monkeypatch.setattr(whisper, "_cues", cues)
    spans = [(0, 3 * RATE_HZ), (4 * RATE_HZ, 7 * RATE_HZ)]
    again = whisper.hear(SpeechWindow(100, hiss(7), spans))
    assert ([cue.text for cue in again.cues], again.unclear_s) == (["from 100", "from 104"], [])
    assert whisper.hear(SpeechWindow(108, hiss(7), spans)).unclear_s == [112]


def test_a_named_language_is_used(whisper, sentences):
    window = next(vad.windows([sentences[3][0]]))
    assert [whisper.hear(window, language).language for language in (None, "fr")] == ["en", "fr"]
    assert list(map(language_code, ["German", " DE", "de-AT", "pt_BR"])) == ["de", "de", "de", "pt"]
    with pytest.raises(InputError, match="unknown --language"):
        language_code("")


def test_each_track_is_heard_and_a_mix_beside_its_parts_once(
    service, hearing_keys, sentences, tmp_path
):
    (first, said), (second, also_said) = sentences[3], sentences[5]
    tracks = [(sound, "und") for sound in (hiss(2), first, second, first / 2)]
    path = videos.with_sound_tracks(tmp_path / "call.mka", *tracks)
    made = service(**hearing_keys)
    stored = made.indexer.speech(path, open_media(path), None)
    heard = words_of(" ".join(cue.text for cue in stored))
    assert all(len(words & set(heard)) > 0.7 * len(words) for words in (said, also_said))
    assert len(heard) < 1.3 * (len(said) + len(also_said))
    prompt = "".join(made.models().perception.perceive(open_media(path)).parts)
    assert all(cue.text in prompt for cue in stored)


def test_a_short_upload_is_transcribed_once_and_not_on_disk(
    profile, index_keys, tmp_path, monkeypatch
):
    languages = []

    def hear(self, window, language, last_language):
        languages.append(language)
        return Heard([Cue(0, 1, "hello")], "en", [3.0])

    monkeypatch.setattr(Whisper, "hear", hear)
    path = videos.with_sound_tracks(tmp_path / "a.mka", (hiss(9, 0.1), "und"))
    with served(profile(**index_keys, depth=0)) as server:
        file = {"file_id": server.client.files.create(file=path, purpose="user_data").id}
        for model, language in ("magus", None), ("magus-base", None), ("magus-base", "Dutch"):
            messages = [user({"type": "file", "file": file}, "What is said?")]
            fields = BASE | {"model": model, "extra_body": {"language": language}}
            reply = server.chat(messages=messages, **fields)
            assert "a voice at 00:03 could not be made out" in reply.magus["warnings"][0]
    assert (languages, list(tmp_path.glob("cache/indexes/*"))) == ([None, "nl"], [])


def test_a_second_language_in_one_window_is_heard_in_its_own(whisper, sentences, shared_data):
    german = open_media(shared_data / "input-cases/german.flac").waveform(RATE_HZ)
    english, said = sentences[3]
    alone = set(words_of(" ".join(cue.text for cue in heard_in(whisper, german).cues)))
    for first, second in (german, english), (english, german):
        cues, _ = heard_in(whisper, np.concatenate([first, hiss(1), second]))
        heard = set(words_of(" ".join(cue.text for cue in cues)))
        assert all(len(words & heard) > 0.6 * len(words) for words in (said, alone))


def test_an_unsure_guess_at_a_voices_language_does_not_cut_its_window(whisper, monkeypatch):
    def first_logits(decoder, features, states=slice(None)):
        logits, is_second_voice = torch.zeros(51_865), bool(states.start)
        language, log_odds = ("fi", 4.5) if is_second_voice else ("en", 20)
        logits[decoder.language_tokens[language]] = log_odds
        return logits

    heard = []
    monkeypatch.setattr(GreedyDecoder, "first_logits", first_logits)
    monkeypatch.setattr(whisper, "_cues", lambda _, part: heard.append(len(part.samples)) or {})
    whisper.hear(SpeechWindow(0, hiss(7), [(0, 3 * RATE_HZ), (4 * RATE_HZ, 7 * RATE_HZ)]))
    assert heard[0] == 7 * RATE_HZ


def test_tracks_that_differ_by_a_word_are_both_kept():
    said = iter(["We leave on the first train", "We leave on the last train", "the last train"])
    tracks = [[hiss(9, 0.1)]] * 3
    cues, _ = transcribe(tracks, lambda window, last: Heard([Cue(0, 3, next(said))], "en", []))
    assert [cue.text.split()[-2] for cue in cues] == ["first", "last"]


def test_subtitles_that_are_not_the_speech_do_not_silence_it(
    service, hearing_keys, sentences, tmp_path
):
    sound, said = sentences[3]
    path = videos.with_sound_tracks(tmp_path / "a.mka", (sound, "und"))
    perception = service(**hearing_keys).models().perception
    prompt = "".join(perception.perceive(open_media(path), 1, None, [Cue(0, 1, "ISO 400")]).parts)
    assert "ISO 400" in prompt
    assert len(said & set(words_of(prompt))) > 0.7 * len(said)
    (tmp_path / "a.en.forced.srt").write_text(videos.srt((0, 1, "Exit")))
    assert subtitles_beside(path) == []


@pytest.mark.parametrize("is_subtitled", [True, False])
def test_the_printed_transcript_of_a_short_recording_is_a_questions(
    run_magus, service, profile, hearing_keys, sentences, tmp_path, is_subtitled
):
    sound, said = sentences[3]
    path = videos.with_sound_tracks(tmp_path / "a.mka", (sound, "und"))
    cue = Cue(0, len(sound) / RATE_HZ, " ".join(sorted(said)) if is_subtitled else "ISO 400")
    (tmp_path / "a.srt").write_text(videos.srt(cue))
    printed = run_magus("transcript", path, "--json", "--profile", profile(**hearing_keys))[1]
    texts = [row["text"] for row in json.loads(printed)]
    assert (cue.text in texts, len(texts) == 1) == (True, is_subtitled)
    perception = service(**hearing_keys).models().perception
    prompt = "".join(perception.perceive(open_media(path), 1, None, [cue]).parts)
    assert all(text in prompt for text in texts)
    assert ("Transcript of" in prompt) != is_subtitled
