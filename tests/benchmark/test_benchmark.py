"""`magus bench` on the runtime itself. No test depends on how long anything takes."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from magus import MagusError, open_media
from magus.benchmark import hardware, local, meter, samples, traffic, variants
from magus.benchmark.workloads import STANDARD_SEARCH, BenchPlan, Load
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.layers.native_decoder import NativeDecoderLayers
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import Placement
from magus_kernels import native
from magus_runtime.index.store import IndexStore
from tests.helpers import tiny, videos
from tests.helpers.real_configs import save_config

needs_native = pytest.mark.skipif(not native.instruction_sets(), reason="needs x86-64 with AVX2")


@pytest.fixture
def quick_ceilings(monkeypatch):
    monkeypatch.setattr(hardware, "_READ_BYTES", 2**22)
    monkeypatch.setattr(hardware, "_MATRIX_SIDES", (64,))


@pytest.fixture
def bench(run_magus, profile, monkeypatch, quick_ceilings):
    """Gives the results. Each arm runs in this process, which spares seconds of imports."""
    run = subprocess.run

    def run_here(command, **options):
        if local.__package__ not in command:
            return run(command, **options)
        local.carry_out(Path(command[-1]))
        return subprocess.CompletedProcess(command, 0)

    def results(*flags, **keys):
        status, out, err = run_magus("bench", *flags, "--profile", profile(**keys), "--json")
        assert status == 0, err
        return json.loads(out)["results"]

    monkeypatch.setattr(subprocess, "run", run_here)
    return results


def test_a_search_is_reported_cold_and_warm(run_magus, profile, quick_ceilings, tmp_path):
    flags = ["--clients", 2, "--rate", 50, "--requests", 1, "--plot", tmp_path / "plot.png"]
    status, out, err = run_magus("bench", *flags, "--profile", profile(), "--json")
    report = json.loads(out)
    assert (status, report["format"]) == (0, 1)
    assert report["setup"]["versions"]["torch"] in torch.__version__
    (result,) = report["results"]
    for run, count in zip([result["cold"], *result["warm"]], (1, 2, 1), strict=True):
        usage, engines = run["usage"], run["engines"]
        assert (usage["calls"], usage["generated_tokens"]) == (10 * count, 3 * 48 * count)
        assert len(run["total_s"]["all"]) == run["finished"] == count
        assert run["first_token_s"]["p50"] < run["total_s"]["p50"] <= run["total_s"]["p99"]
        assert 0 < run["share_outside_engines"] < 1
        assert list(run["stages_s"]) == ["reading", "answer: answering", "answer: advice"]
        # The tower ran for each, so no picture had been seen.
        once = result["cold"]["engines"]["towers"]["gop"]
        assert engines["towers"]["gop"] == pytest.approx(count * once)
        assert sorted(engines) == ["decode", "prefill", "towers"]
    assert "search on torch cpu fp32  50 a second  1/1" in err
    assert Image.open(tmp_path / "plot.png").format == "PNG"


def test_each_ablation_turns_its_optimisation_off(bench, monkeypatch):
    monkeypatch.setitem(STANDARD_SEARCH, "advice_tokens", 6)
    results = bench("search", "--ablate", "--requests", 1, step_tokens=32)
    runs = {result["without"]: result["warm"][0] for result in results}
    whole = runs.pop(None)

    def times(without, engine, work):
        return runs[without]["engines"][engine][work] / whole["engines"][engine][work]

    assert runs["prefix cache"]["usage"]["cached_tokens"] == 0 < whole["usage"]["cached_tokens"]
    assert times("prefix cache", "towers", "gop") == 1 < times("both caches", "towers", "gop")
    assert times("media first", "prefill", "gop") > 1
    assert times("batching", "decode", "gb") > 2
    assert times("chunked prefill", "prefill", "gb") < 1
    for run in runs.values():
        assert run["slowdown"] == run["total_s"]["p50"] / whole["total_s"]["p50"]


@needs_native
def test_each_pair_of_backend_and_precision_that_can_run_is_run(bench):
    grid = ["--backend", "native", "--backend", "torch"]
    grid += ["--precision", "int8", "--precision", "fp32"]
    results = bench("decode", "--tokens", 3, "--requests", 1, *grid)
    names = ["native cpu int8", "torch cpu int8", "torch cpu fp32"]
    assert [result["runs_on"] for result in results] == names
    assert [result["warm"][0]["usage"]["generated_tokens"] for result in results] == [3] * 3


@needs_native
def test_native_is_ablated_against_the_next_best_backend():
    (arm,) = variants.combinations(load_profile("small"), ["native"], [])
    ablated = {each.without: str(each.placement) for each in variants.ablations(arm, "decode")}
    assert ablated["native kernels"] == "onnx cpu int8"
    assert ablated["native kernels and 8-bit weights"] == "onnx cpu fp32"


@needs_native
def test_no_ablation_takes_a_backend_that_refuses_the_model(tmp_path, capsys):
    profile = load_profile("small", model=save_config(tmp_path, "Qwen/Qwen3.5-2B"))
    (arm,) = variants.combinations(profile, ["native"], [])
    ablated = {str(each.placement) for each in variants.ablations(arm, "decode")}
    assert ablated == {"native cpu int8", "torch cpu fp32"}
    assert "not run without native kernels: the onnx backend" in capsys.readouterr().err


def test_a_report_has_the_budgets_that_followed_from_the_model(
    bench, run_magus, profile, tiny_qwen2
):
    flags = ["--tokens", 2, "--requests", 1, "--model", tiny_qwen2, "--json"]
    _, out, _ = run_magus("bench", "decode", *flags, "--profile", profile(step_tokens=32))
    given, (result,) = (json.loads(out)[key] for key in ("profile", "results"))
    assert (given["model"]["media_tokens"], given["runtime"]["step_tokens"]) == ("auto", 32)
    assert result["fitted"]["model"]["media_tokens"] == tiny.CONTEXT_TOKENS // 2


def test_each_switch_of_the_gpu_path_is_ablated_and_reaches_the_model(fast_cuda, profile):
    sampled = {"temperature": 1, "top_p": 0.9, "device": "cuda", "precision": "int4"}
    (arm,) = variants.combinations(load_profile(profile(**sampled)), ["torch"], [])
    turned_off = []
    for ablated in variants.ablations(arm, "long-video"):
        with (
            patch("magus.fitting.require_precision"),
            patch("magus.service.LocalModel") as load,
            closing(Service(ablated.profile)) as service,
        ):
            service.model()
        turned_off += [key for key, on in vars(load.call_args.args[2]).items() if on is False]
    assert set(turned_off) == {key for key, value in arm.profile.runtime if value is True}


def test_each_long_video_is_indexed_anew_and_leaves_no_index(bench, index_keys, tmp_path):
    video = videos.write(tmp_path / "short.mp4", videos.scenes(("red", 2), ("blue", 2)))
    keys = index_keys | {"long_video__agents": ["grounding"], "long_video__reflections": 0}
    (result,) = bench("long-video", "-i", video, "--requests", 1, **keys)
    assert "indexing" in result["warm"][0]["stages_s"]
    assert "share_outside_engines" not in result["warm"][0]  # retrieval is an engine too
    assert (IndexStore(0).root.exists(), IndexStore(0).folders()) == (True, [])


def test_generation_leaves_no_file(bench, tmp_path, monkeypatch):
    from tests.helpers import tiny_diffusion

    keys = tiny_diffusion.RECIPES["image"]
    keys = keys | {"name": tiny_diffusion.save_stable_diffusion(tmp_path / "model")}
    monkeypatch.chdir(tmp_path)
    (result,) = bench("generation", "--requests", 1, **{f"image__{k}": keys[k] for k in keys})
    assert any(stage.startswith("image: ") for stage in result["warm"][0]["stages_s"])
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["serch"], "search"),
        (["--rate", "nan"], "--rate must be"),
        (["--clients", 0], "--clients"),
        (["--clients", 1000, "--requests", 11], "10,000 requests"),
        (["--backend", "torch", "--backend", "tensorrt"], "only on an NVIDIA GPU"),
        (["--precision", "fp32", "--precision", "fp7"], "precision"),
        (["--plot", "plot.txt"], "must end in"),
        (["--plot", "missing/plot.png"], "cannot write"),
        (["-i", "missing.png"], "missing.png"),
        (["--model", "./no/such"], "./no/such"),
        (["--url", "nowhere", "--ablate"], "cannot take --ablate"),
        (["--url", "nowhere"], "is no URL"),
        (["--url", "http://127.0.0.1:80000"], "is no URL"),
        (["decode", "--tokens", 1024], "--tokens 960 at most"),
    ],
)
def test_bad_input_is_refused_with_its_cause(bench, run_magus, profile, flags, cause):
    status, out, err = run_magus("bench", *flags, "--profile", profile())
    assert (status, out, cause in err) == (2, "", True), err


def test_a_picture_is_neither_taken_for_a_video_nor_overwritten(run_magus, photos):
    for flags, cause in (["long-video"], "is image"), (["--plot", photos[0]], "also an input"):
        status, _, err = run_magus("bench", "-i", photos[0], *flags)
        assert (status, cause in err) == (2, True)


def test_work_is_counted_as_torch_counts_it(tiny_vlm, reference):
    model, counted = reference.model, meter.operations_per_token(Checkpoint.open(str(tiny_vlm)))

    def in_products_with_weights(work):
        with FlopCounterMode(display=False) as counter:
            work()
        by_operator = counter.get_flop_counts()["Global"]
        return by_operator.get(torch.ops.aten.mm, 0) + by_operator.get(torch.ops.aten.addmm, 0)

    token, tile = torch.tensor([[5]]), torch.ones(1, 1, 3, 64, 64)
    assert counted["layers"] + counted["head"] == in_products_with_weights(lambda: model(token))
    in_tower = in_products_with_weights(lambda: model.get_image_features(tile))
    assert counted["vision"] * tiny.TOKENS_PER_TILE == in_tower


@needs_native
def test_a_native_step_is_held_to_read_what_was_packed(tiny_vlm):
    weights = Weights(Checkpoint.open(str(tiny_vlm)), Placement.resolve("native"))
    NativeDecoderLayers(weights)
    packed = sum(part.nbytes for parts in weights.packed.values() for part in parts)
    padding = (128 + 8) / (96 + 8)  # the tiny width is not a whole number of cache lines
    counted = meter.bytes_per_step(weights.checkpoint, weights.placement)
    assert packed == pytest.approx(counted * padding, rel=0.01)


@pytest.mark.parametrize(("features", "gain"), [(["avx2"], 4), (["dot", "i8mm"], 8)])
def test_the_ceiling_of_8_bits_is_above_that_of_fp32(monkeypatch, features, gain):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(hardware, "_product_gop_s", lambda *_: 100)
    monkeypatch.setattr(hardware, "_native_gop_s", lambda: 300)
    rates = [
        hardware.matmul_gop_s(Placement(backend, torch.device("cpu"), precision))
        for backend, precision in (("onnx", "fp32"), ("torch", "int8"), ("native", "int8"))
    ]
    assert rates == [100, 100, 100 * gain]


@needs_native
def test_a_slow_blas_does_not_lower_the_ceiling_of_the_native_kernels(monkeypatch):
    monkeypatch.setattr(hardware, "_product_gop_s", lambda *_: 1e-9)
    monkeypatch.setattr(hardware, "_best_ms", lambda *_: 1)
    operations = native.kernels().multiply_in_registers(1, 1)
    items = hardware._ITEMS_PER_THREAD * torch.get_num_threads()
    rate = hardware.matmul_gop_s(Placement("native", torch.device("cpu"), "int8"))
    assert rate == pytest.approx(items * operations / 1e6)


def test_fresh_media_is_new_throughout_and_still_looks_the_same(photos, tmp_path):
    video = videos.write(tmp_path / "short.mp4", videos.scenes(("red", 1), ("blue", 1)))
    pictures = [photos[0], *(samples.fresh_picture(photos[0], tmp_path / n) for n in "ab")]
    clips = [video, *(samples.fresh_video(video, tmp_path / n) for n in "ab")]
    for source, first, second in (
        [open_media(path).pixels()[None].astype(int) for path in pictures],
        [open_media(path).frames_at([0.5, 1.5]).astype(int) for path in clips],
    ):
        assert (first != second).any(axis=(1, 2, 3)).all()
        assert np.abs(first - source).mean() < 10


def test_white_stays_white_under_the_noise(tmp_path):
    Image.new("RGB", (640, 480), "white").save(white := tmp_path / "white.png")
    assert open_media(samples.fresh_picture(white, tmp_path / "fresh")).pixels().min() > 235


def test_an_arm_that_is_interrupted_in_its_imports_prints_nothing(tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    command = [sys.executable, "-m", "magus.benchmark", "order.json"]
    in_foreground = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, preexec_fn=in_foreground)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


class Gathering:
    """After the cold request, it answers only once `size` are waiting, and fails the last."""

    def __init__(self, size):
        self.barrier, self.trials, self.most_waiting = asyncio.Barrier(size), [], 0

    def watching(self, trials):
        return nullcontext({})

    async def ask(self, trial):
        self.trials.append(trial)
        self.most_waiting = max(self.most_waiting, sum(not t.ended_at for t in self.trials))
        if len(self.trials) > 1:
            await self.barrier.wait()
        if trial in self.trials[6:]:
            raise MagusError("too many")


@pytest.mark.parametrize(("load", "size"), [(Load(6, clients=3), 3), (Load(6, rate_per_s=1e3), 6)])
def test_clients_wait_for_their_answers_and_arrivals_do_not(load, size):
    target = Gathering(size)
    (run,) = asyncio.run(traffic.measure(target, BenchPlan(workload="decode", loads=[load])))[
        "warm"
    ]
    assert (target.most_waiting, run["finished"], run["failures"]) == (size, 5, {"too many": 1})
    assert len({trial.text for trial in target.trials}) == 7


def test_overlapping_time_counts_once():
    assert traffic.covered_s([(5, 6), (0, 2), (1, 3), (1.5, 2)]) == 4
