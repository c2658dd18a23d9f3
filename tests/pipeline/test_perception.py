import json
import re

import numpy as np
import pytest
import torch
import transformers

from bench import random_omni
from magus import open_media
from magus.agents.replies import words_of
from magus_runtime.auxiliary.sound import SOUNDS
from magus_runtime.media.clips import Sound, Video
from magus_runtime.multimodal.pieces import Media
from tests.helpers.videos import srt

NOISE = np.random.default_rng(0).normal(0, 0.1, 48_000 * 3).astype(np.float32)


def video(seconds, sound=None):
    frames = np.random.default_rng(0).integers(0, 256, (seconds * 2, 32, 48, 3), np.uint8)
    return Video(frames, 2, sound)


def text_of(percept):
    return "".join(part for part in percept.parts if isinstance(part, str))


@pytest.fixture
def perceive(service, hearing_keys):
    return lambda source, **changes: (
        service(**hearing_keys | changes).models().perception.perceive(source)
    )


def test_a_video_is_frames_with_their_times(perceive):
    percept = perceive(video(8), video_frames=4)
    assert sum(isinstance(part, Media) for part in percept.parts) == 4
    assert [f"00:0{second}" in text_of(percept) for second in (1, 3, 5, 7)] == [True] * 4
    assert (percept.kinds, percept.warnings) == ({"video"}, [])


def test_what_is_left_out_of_a_long_video_is_said(perceive):
    percept = perceive(video(60, Sound(np.zeros(480_000), 8000)), hearing__max_s=10)
    seen, heard = percept.warnings
    assert "one frame in 8 s" in seen
    assert "first 10 s of 60 s" in heard


def test_subtitles_that_do_not_all_fit_are_read_from_start_to_end(perceive, tmp_path):
    (path := tmp_path / "a.srt").write_text(srt(*((n, n + 1, f"#{n}#") for n in range(100, 900))))
    percept = perceive(open_media(path), media_tokens=256)
    read = [int(number) for number in re.findall(r"#(\d+)#", text_of(percept))]
    assert (read[0], read[-1] > 800) == (100, True)
    assert f"only {len(read)} of 800 subtitles" in percept.warnings[0]


def test_noise_gets_no_words_and_the_names_that_clap_gives(service, hearing_keys, tiny_clap):
    perception = service(**hearing_keys).models().perception
    percept = perception.perceive(Sound(NOISE, 48_000))

    processor = transformers.AutoProcessor.from_pretrained(tiny_clap)
    inputs = processor.tokenizer(
        [f"the sound of {s}" for s in SOUNDS], padding=True, return_tensors="pt"
    )
    inputs |= processor.feature_extractor(NOISE, sampling_rate=48_000, return_tensors="pt")
    with torch.no_grad():
        wanted = (
            transformers.ClapModel.from_pretrained(tiny_clap)(**inputs)
            .logits_per_audio[0]
            .softmax(0)
        )
    torch.testing.assert_close(perception._clap.probabilities(NOISE), wanted)
    assert text_of(percept).startswith(f"The recording sounds like: {SOUNDS[wanted.argmax()]}")
    assert "no clear speech" in text_of(percept)
    assert percept.backends == {"speech": "torch cpu fp32", "sound": "torch cpu fp32"}


def test_a_listener_that_cannot_be_loaded_is_named(perceive, tiny_vlm, tmp_path):
    percept = perceive(Sound(NOISE, 16_000), hearing__speech=tiny_vlm, hearing__sound=tmp_path)
    speech, sound = percept.warnings
    assert all(
        word in speech for word in ("could not be perceived", "not whisper", "hearing.speech")
    )
    assert "hearing.sound" in sound
    assert not percept.kinds


def test_silence_needs_no_listener(perceive):
    percept = perceive(Sound(np.zeros(8000), 8000))
    assert (text_of(percept), percept.backends) == ("The recording is silent.\n", {})


def test_speech_is_heard_past_whispers_window(perceive, shared_data):
    folder = shared_data / "data/audio"
    rows = map(json.loads, (folder / "clips.jsonl").read_text().splitlines())
    rows = [row for row in rows if "transcript" in row][:5]
    samples = np.concatenate([open_media(folder / row["file"]).waveform(16_000) for row in rows])
    assert len(samples) > 30 * 16_000
    heard = set(words_of(text_of(perceive(Sound(samples, 16_000)))))
    for row in rows:
        said = set(words_of(row["transcript"]))
        assert len(said & heard) > 0.7 * len(said)


def test_omni_takes_sound_and_video_itself(service, tmp_path):
    name = random_omni.save(tmp_path / "omni", "tiny")
    perception = service(name=name, media_tokens=60).models().perception
    sound = Sound(NOISE, 48_000)
    heard, seen = perception.perceive(sound), perception.perceive(video(3, sound))
    assert (heard.kinds, seen.kinds) == ({"audio"}, {"video", "audio"})
    assert [part.kind for part in heard.parts + seen.parts] == ["audio", "video"]
    assert "raise model.media_tokens" in heard.warnings[0]
    assert not heard.backends
