"""Runs the named benchmarks, or all of them, on the `small` profile into `bench/results/`.

MAGUS_TEST_DATA may name a folder whose `data/images` holds photos and `questions.jsonl`, beside
`data/videos` and `data/audio`. Without it, drawn pictures stand in, and accuracy,
judging and long video are not measured. MAGUS_QUESTIONS may name the output of
`bench.coco_questions`, for `accuracy_wide` and `search_gain_wide`, and MAGUS_RECEIPTS a clone of
zzzDavid/ICDAR-2019-SROIE, for `receipts`. The races take in llama.cpp if it is installed, and
OpenVINO if MAGUS_OPENVINO names the Python of its environment; see `bench/peers/`.
`transcription` needs espeak-ng, and MAGUS_FASTER_WHISPER naming the Python of an environment
that has what `peers/faster_whisper.py` lists.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import (
    cold_start,
    families,
    fidelity,
    footprint,
    four_bits,
    judging,
    library_scale,
    planning,
    pool_scaling,
    quoting,
    reading,
    report,
    sample_picture,
    search_gain,
    transcription,
)
from bench.host import loading, steps, towers
from bench.long_video import answers, indexing, open_questions, videos
from bench.peers import races
from bench.reference import Reference
from bench.serving import launch, soak, speed, stalls
from magus.api import Magus
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.models.registry import Checkpoint

RESULTS = Path(__file__).parent / "results"
PROFILE = load_profile("small")
IMAGES = Path(data, "data/images") if (data := os.environ.get("MAGUS_TEST_DATA")) else None


def _photos(count: int, scratch: Path) -> list[Path]:
    if IMAGES:
        return sorted(IMAGES.glob("*.jpg"))[:count]
    return sample_picture.save_many(count, scratch)


def _four_bits(service: Service, scratch: Path) -> dict[str, Any]:
    photos = _photos(34, scratch)
    return four_bits.measure(PROFILE, photos[10:], photos[:4], scratch)


def _family(name: str, service: Service, scratch: Path) -> dict[str, Any]:
    service.close()  # the peer needs the memory
    return families.measure(name, _photos(7, scratch), scratch)


def _first_token_page(service: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    service.close()  # the race has a profile of its own
    return races.on_pages(IMAGES.parents[1] / "documents/a4.png", scratch)


def _decoding(branches: int, service: Service, _: Path) -> dict[str, Any]:
    service.close()
    return races.decoding(PROFILE, branches)


def _accuracy(service: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    rows = fidelity.presence_questions(IMAGES)
    with Magus() as magus:
        return {
            "questions": len(rows),
            "transformers_fp32": fidelity.num_right_in_transformers(
                Reference(PROFILE.model.name), rows
            ),
            "plain_answer": fidelity.num_right(magus, rows, threshold=0),
        }


def _search_gain(_: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    rows = fidelity.read_questions(IMAGES / "questions.jsonl")
    on_photos = [row for row in rows if row["media"].suffix == ".jpg"]
    return search_gain.measure(on_photos, search_gain.WITH_PAPERS_RULE)


def _search_gain_wide(_: Service, scratch: Path) -> dict[str, Any] | None:
    if not (questions := os.environ.get("MAGUS_QUESTIONS")):
        return None
    rows = fidelity.read_questions(Path(questions))
    return search_gain.measure(rows, search_gain.PLAIN_AND_DEFAULT)


def _accuracy_wide(_: Service, scratch: Path) -> dict[str, Any] | None:
    if not (questions := os.environ.get("MAGUS_QUESTIONS")):
        return None
    return search_gain.against_fp32(fidelity.read_questions(Path(questions)), scratch)


def _receipts(_: Service, scratch: Path) -> dict[str, Any] | None:
    """Nothing was tuned on these numbers. Ten tiles take long, so they get every other one."""
    if not (folder := os.environ.get("MAGUS_RECEIPTS")):
        return None
    timed, others = (list(reading.receipts(Path(folder), range(n, 400, 16))) for n in (3, 11))
    return {
        "timed": reading.measure(timed, scratch, ["plain", "default", "ten_tiles"]),
        "others": reading.measure(others, scratch, ["default"]),
    }


def _documents(_: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    questions = list(reading.documents(IMAGES.parents[1] / "documents"))
    return reading.measure(questions, scratch, ["plain", "default"])


def _judging(modality: str, service: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    return judging.measure(service, modality, judging.described(IMAGES.parent)[modality])


def _long_video(part: str, service: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    video = partial(videos.spliced, IMAGES.parents[1])
    if part == "indexing":
        return indexing.speed(service, video(6, 1).path)
    if part == "growth":
        return indexing.growth(service, video(6, 1).path, video(60, 1).path)
    if part == "speech":
        clips = sorted((IMAGES.parent / "audio").glob("*.wav"))
        spoken = videos.with_sound(video(60, 1).path, clips, scratch / "spoken.mp4", seed=1)
        return answers.speech(service, spoken, planning.read_labels("speech.jsonl"))
    if part == "open":
        shown = [videos.with_every_showing(IMAGES.parents[1], 6, seed) for seed in (5, 6)]
        labels = planning.read_labels("open_questions.jsonl")
        return open_questions.measure(service, shown, IMAGES.parents[1], labels, scratch)
    hours, labels = [video(60, seed) for seed in (1, 2, 3)], planning.read_labels("events.jsonl")
    if part == "find":
        return answers.finding(service, hours)
    if part == "baseline":
        return {
            f"right_of_{n}_frames": answers.evenly_spaced(service, hours, labels, n)
            for n in (8, 64)
        }
    return answers.answering(service, hours, labels)


def _beside_long_work(_: Service, scratch: Path) -> dict[str, Any] | None:
    if IMAGES is None:
        return None
    indexing.forget(video := videos.spliced(IMAGES.parents[1], 60, 1).path)
    return speed.beside_long_work(_photos(27, scratch), video, scratch)


def _stalls(_: Service, scratch: Path) -> dict[str, Any]:
    with launch.launched() as server:
        figures = stalls.run_each(server.url, seed=0)
        return {"scenarios": figures, "exit_after_hang_ups_s": stalls.exit_after_hang_ups(server)}


def _soak(_: Service, scratch: Path) -> dict[str, Any]:
    from tests.helpers import tiny

    model = {
        "name": str(tiny.save_smolvlm(scratch / "tiny")),
        "backend": "torch",
        "precision": "fp32",
    }
    keys = {f"model.{key}": value for key, value in model.items()} | soak.PROFILE_KEYS
    keys |= {"search.task": "answer", "search.advice_tokens": 5}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    (profile := scratch / "tiny.toml").write_text("".join(lines))
    with launch.launched("--profile", profile) as server:
        figures = soak.soak(server.url, 20_000, stalls.run_each)
    return figures | {"model": "tiny random SmolVLM", "runs_on": "torch fp32"}


BENCHMARKS: dict[str, Callable[[Service, Path], dict[str, Any] | None]] = {
    "standard_search": lambda service, tmp: races.on_photos(service, _photos(7, tmp), "search"),
    "first_token": lambda service, tmp: races.on_photos(service, _photos(11, tmp), "answer"),
    "first_token_page": _first_token_page,
    **{f"standard_search_{name}": partial(_family, name) for name in ("qwen3-vl-2b", "qwen3.5-2b")},
    "algorithm_1": lambda service, tmp: races.algorithm_1(service, _photos(7, tmp)),
    **{f"decode_{branches}": partial(_decoding, branches) for branches in (1, 8)},
    "quoting": lambda service, scratch: quoting.measure(service, PROFILE, _photos(3, scratch)),
    "transcription": lambda service, scratch: transcription.measure(service, IMAGES, scratch),
    "pool_scaling": lambda service, _: pool_scaling.measure(
        Checkpoint.open(PROFILE.model.name), service.placement, service.cache
    ),
    "cold_start": lambda _, scratch: cold_start.measure(PROFILE, _photos(6, scratch), scratch),
    "footprint": lambda _, scratch: footprint.measure(_photos(16, scratch), scratch),
    "divergence": lambda service, scratch: fidelity.divergence(
        service.model(), Reference(PROFILE.model.name), _photos(10, scratch)
    ),
    "batch_effect": lambda _, scratch: fidelity.batch_effect(_photos(16, scratch)),
    "accuracy": _accuracy,
    "accuracy_wide": _accuracy_wide,
    "search_gain": _search_gain,
    "search_gain_wide": _search_gain_wide,
    "receipts": _receipts,
    "documents": _documents,
    "document_length": lambda _, scratch: reading.length(scratch),
    "facts": lambda _, scratch: reading.measure(list(reading.facts()), scratch, ["default"]),
    "four_bits": _four_bits,
    "planning": lambda service, _: planning.accuracy(
        service, planning.read_labels("instructions.jsonl")
    ),
    "planning_for_text": lambda service, _: planning.accuracy(
        service, planning.read_labels("instructions_for_text.jsonl")
    ),
    "cognition_overhead": lambda _, scratch: planning.overhead(_photos(1 + 24, scratch)),
    **{f"judging_{kind}": partial(_judging, kind) for kind in ("image", "video", "audio")},
    **{
        f"long_video_{part}": partial(_long_video, part)
        for part in ("indexing", "growth", "find", "answers", "baseline", "speech", "open")
    },
    "serving_throughput": lambda _, scratch: speed.throughput(_photos(10, scratch)),
    "serving_small_pool": lambda _, scratch: speed.small_pool(scratch),
    "serving_beside_long_work": _beside_long_work,
    "serving_stalls": _stalls,
    "serving_soak": _soak,
    "library_scale": lambda _, scratch: library_scale.measure(scratch),
}

TARGETS: dict[str, Callable[[dict[str, Any]], object]] = {
    "serving_stalls": lambda figures: stalls.require_healthy([figures["scenarios"]]),
    "serving_soak": soak.require_targets,
}

# These load no model of the profile's.
ON_THE_HOST: dict[str, Callable[[Path], dict[str, Any]]] = {
    "host_steps": lambda _: steps.measure(),
    "host_towers": lambda _: towers.measure(),
    "host_loading": loading.measure,
}


def main(names: list[str]) -> None:
    known = [*BENCHMARKS, *ON_THE_HOST]
    if unknown := set(names) - set(known):
        sys.exit(f"unknown benchmarks {sorted(unknown)}; use any of: {', '.join(known)}")
    for name in names or known:
        if name in ON_THE_HOST:
            with tempfile.TemporaryDirectory() as scratch:
                measured = ON_THE_HOST[name](Path(scratch))
            report.write(RESULTS / f"{name}.json", measured, torch.device("cpu"))
            continue
        with closing(Service(PROFILE)) as service, tempfile.TemporaryDirectory() as scratch:
            service.model()  # engines are built before anything is timed
            figures = BENCHMARKS[name](service, Path(scratch))
            if figures is None:
                print(f"{name}: not run, for want of its data; see bench/__main__.py")
                continue
            setup = {
                "model": PROFILE.model.name,
                "runs_on": str(service.placement),
                "pictures": "photos" if IMAGES else "drawn",
            }
            report.write(RESULTS / f"{name}.json", setup | figures, service.placement.device)
            if name in TARGETS:  # only now, so that a miss still leaves its figures
                TARGETS[name](figures)


main(sys.argv[1:])
