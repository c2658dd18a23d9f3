"""Transcribing ten minutes against faster-whisper in int8: the time, and the word errors.

The recording is made of turns. In one, a reader says the eight LJ Speech sentences of the test
data (50 s), each time in another order and at another speed. In the next, one of espeak-ng's
English voices reads 12 new lines of `labels/instructions.jsonl`. Both sides are told the language,
and are timed from the WAV file to its text with the model loaded. Errors are substituted, missing
and added words, after Whisper's own normalisation of both texts.
"""

import json
import os
import random
import subprocess
import time
import wave
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from bench.peers.faster_whisper import FasterWhisper, Settings
from bench.planning import read_labels
from magus import open_media
from magus.service import Service
from magus_runtime.auxiliary.speech.transcription import transcribe
from magus_runtime.auxiliary.speech.vad import RATE_HZ
from magus_runtime.auxiliary.speech.whisper import Whisper
from magus_runtime.media.clips import Samples

_LENGTH_S, _RUNS, _LINES_PER_TURN = 600, 2, 12
_VOICES = "en-us", "en-gb", "en-us+f3"
_TRIED = Settings(8, 1, True), Settings(32, 1, True), Settings(0, 1, False)


def measure(service: Service, images: Path | None, scratch: Path) -> dict[str, Any] | None:
    """MAGUS_FASTER_WHISPER names the Python of the peer's environment."""
    from transformers import AutoTokenizer

    if not (images and (python := os.environ.get("MAGUS_FASTER_WHISPER"))):
        return None
    whisper, clips = service.indexer.whisper, images.parent / "audio"
    normalize = AutoTokenizer.from_pretrained(whisper.name).normalize
    said = normalize(record(clips, _LENGTH_S, path := scratch / "talk.wav")).split()
    record(clips, 10, warm_up := scratch / "warm_up.wav")

    def run(side: Callable[[Path], str]) -> dict[str, float]:
        began_at = time.perf_counter()
        text = side(path)
        seconds = time.perf_counter() - began_at
        return {"seconds": seconds, "word_errors": word_errors(said, normalize(text).split())}

    with closing(FasterWhisper(python, whisper.name, torch.get_num_threads(), scratch)) as peer:
        peers = {each: partial(peer.transcribe, language="en", settings=each) for each in _TRIED}
        ours = partial(heard_in, whisper, language="en")
        for side in ours, peers[_TRIED[0]]:
            side(warm_up)
        trial = {settings: run(side) for settings, side in peers.items()}
        fastest = min(trial, key=lambda settings: trial[settings]["seconds"])
        runs = defaultdict(list)
        for _ in range(_RUNS):
            runs["magus"].append(run(ours))
            runs["faster_whisper"].append(run(peers[fastest]))
    median_s = {name: median(each["seconds"] for each in own) for name, own in runs.items()}
    return {
        "model": whisper.name,
        "runs_on": whisper.backend,
        "words": len(said),
        "median_s": median_s,
        "speedup": median_s["faster_whisper"] / median_s["magus"],
        "runs": runs,
        "magus_detecting_the_language": run(partial(heard_in, whisper, language=None)),
        "faster_whisper": fastest._asdict()
        | {"versions": peer.versions, "trial": [key._asdict() | trial[key] for key in trial]},
    }


def heard_in(whisper: Whisper, path: Path, language: str | None) -> str:
    sound: Any = open_media(path)
    tracks = [sound.sound_blocks(RATE_HZ, 0)]
    cues, _ = transcribe(tracks, lambda window, last: whisper.hear(window, language, last))
    return " ".join(cue.text for cue in cues)


def word_errors(said: Sequence[str], heard: Sequence[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def record(clips: Path, length_s: float, path: Path, seed: int = 0) -> str:
    """Writes whole sentences until the file is that long, and returns their text."""
    rng, texts = random.Random(seed), []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        for samples, text in _sentences(clips, rng, path.with_name("line.wav")):
            padded = np.pad(samples.clip(-1, 1), (0, round(rng.uniform(0.2, 1) * RATE_HZ)))
            file.writeframes((padded * 32767).astype("<i2").tobytes())
            texts.append(text)
            if file.tell() >= length_s * RATE_HZ:
                break
    return " ".join(texts)


def _sentences(clips: Path, rng: random.Random, scratch: Path) -> Iterator[tuple[Samples, str]]:
    def sound(path: Path, speed: float = 1) -> Samples:
        source: Any = open_media(path)
        return source.waveform(round(RATE_HZ / speed))

    rows = map(json.loads, (clips / "clips.jsonl").read_text("utf-8").splitlines())
    read = [row for row in rows if "transcript" in row]
    lines = cycle(row["instruction"] for row in read_labels("instructions.jsonl"))
    for voice in cycle(_VOICES):
        speed = rng.uniform(0.9, 1.1)
        for row in rng.sample(read, len(read)):
            yield sound(clips / row["file"], speed), row["transcript"]
        for line in islice(lines, _LINES_PER_TURN):
            command = ["espeak-ng", "-v", voice, "-s", "150", "-w", str(scratch)]
            subprocess.run(command, input=line.encode(), check=True)
            yield sound(scratch), line
