"""`magus doctor --model`, which has only a config.json to go by."""

import json
import shutil
from contextlib import closing

import huggingface_hub
import pytest
import transformers

from magus.doctor.meta_model import size_from_config
from magus.fitting import outline, size_of
from magus.profiles import load_profile
from magus.service import Service
from tests.helpers.real_configs import CONFIGS, save_config
from tests.helpers.tiny_gemma import save_gemma
from tests.helpers.tiny_qwen import save_qwen

MOE = "Qwen/Qwen3-VL-30B-A3B-Instruct"


@pytest.fixture(autouse=True)
def _no_search_for_tensorrt(monkeypatch):
    """It takes a second."""
    monkeypatch.setattr("magus.doctor.machine._tensorrt_version", lambda: None)


@pytest.fixture
def doctor(run_magus, tmp_path):
    def examine(folder, *flags, memory_gib=1000):
        (profile := tmp_path / "mine.toml").write_text(f"runtime.memory_gib = {memory_gib}")
        given = "--model", folder, "--profile", profile, "--device", "cpu"
        status, out, _ = run_magus("doctor", *given, "--json", *flags)
        report = json.loads(out)
        assert status == bool(report["problems"])
        return report["model"], report["problems"]

    return examine


@pytest.mark.parametrize("name", CONFIGS)
def test_the_parameters_are_as_published_and_2b_leads(doctor, tmp_path, name):
    model, _ = doctor(save_config(tmp_path / "model", name))
    assert (model["parameters"], model["downloaded"]) == (CONFIGS[name][1], False)
    assert model["policy"] == ("guided" if "1B" in name else "model")


@pytest.mark.parametrize(
    ("save", "name"),
    [(save_qwen, "qwen2_5_vl"), (save_qwen, "qwen3_5_moe"), (save_gemma, "gemma4_e")],
)
def test_the_config_tells_what_the_files_hold(doctor, tmp_path, save, name):
    whole, bare = save(tmp_path / "whole", name), tmp_path / "bare"
    bare.mkdir()
    shutil.copy(whole / "config.json", bare)
    told, held = size_from_config(outline(str(bare))), size_of(outline(str(whole)))
    assert told.num_parameters == pytest.approx(held.num_parameters, rel=1e-3)
    assert told.block_parameters == pytest.approx(held.block_parameters, rel=1e-3)
    assert doctor(bare)[0] == doctor(whole)[0] | {
        "name": str(bare),
        "downloaded": False,
        "parameters": told.num_parameters,
    }


def test_a_model_that_is_too_large_gets_its_sizes(doctor, tmp_path):
    model, (problem,) = doctor(save_config(tmp_path / "model", MOE), memory_gib=4)
    assert (model["fits"], model["runs_on"]) == (False, "torch cpu int8")
    assert model["sizes_gib"]["weights"] == pytest.approx(31.07e9 * 8.25 / 8 / 2**30, rel=0.02)
    assert "runtime.memory_gib allows 4.00" in problem


def test_a_quantised_model_is_counted_as_it_is_published(doctor, tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    awq |= {"version": "gemm", "modules_to_not_convert": ["visual", "mlp.gate"]}
    model, _ = doctor(save_config(tmp_path / "model", MOE, quantization_config=awq))
    # 29.9 billion in 4 bits and their scales; a table in bf16, and the head and the tower in fp32.
    weight_bytes = 29.9e9 * 4.3 / 8 + 0.311e9 * 2 + (0.311e9 + 0.539e9) * 4
    assert model["sizes_gib"]["weights"] == pytest.approx(weight_bytes / 2**30, rel=0.02)
    assert (model["runs_on"], "AWQ" in model["quantization"]) == ("torch cpu int4", True)


def test_a_backend_that_cannot_run_it_is_the_problem(doctor, tmp_path):
    model, (problem,) = doctor(save_config(tmp_path / "model", "Qwen/Qwen3.5-2B"), "--backend=onnx")
    assert (model["runs_on"], model["modalities"]) == (None, ["image", "video"])
    assert "the onnx backend cannot export the recurrence" in problem


def test_the_slow_path_is_named(run_magus, tmp_path):
    small = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=small | {"model_type": "llama"},
        vision_config=small | {"model_type": "clip_vision_model"},
    )
    config.save_pretrained(tmp_path)
    status, out, _ = run_magus("doctor", "--model", tmp_path, "--device", "cpu")
    assert status == 0
    for words in ("on torch cpu fp32", "the slow path", "'llava'", "image, video as stills", "yes"):
        assert words in out


def test_of_a_hub_model_only_the_config_is_fetched(doctor, tmp_path, monkeypatch):
    def download(name, allow_patterns, local_files_only=False, **_):
        if local_files_only:
            raise FileNotFoundError
        assert all(pattern.endswith(".json") for pattern in allow_patterns)
        return save_config(tmp_path / "hub", name)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", None)
    model, problems = doctor("Qwen/Qwen3.5-2B")
    assert (problems, model["fits"], model["family"]) == ([], True, "Qwen3.5")
    assert model["sizes_gib"]["recurrent states"] > 0


@pytest.mark.parametrize("command", [["ask", "Hi"], ["doctor"]])
@pytest.mark.parametrize(
    ("files", "named", "cause"),
    [
        (["m.Q4_K_M.gguf"], "", "GGUF"),
        (["m.Q4_K_M.gguf"], "m.Q4_K_M.gguf", "GGUF"),
        (["m.Q4_K_M.gguf", "config.json"], "", "GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "only an adapter"),
        (["pytorch_model.bin", "config.json"], "", "pickled"),
        (["config.json"], "config.json", "name the folder"),
    ],
)
def test_what_is_taken_for_a_checkpoint_is_named(run_magus, tmp_path, command, files, named, cause):
    for name in files:
        (tmp_path / name).write_text('{"model_type": "llama"}')
    status, out, error = run_magus(*command, "--model", tmp_path / named)
    assert (bool(status), cause in out + error) == (True, True), out + error


def test_only_a_hub_model_is_ever_not_downloaded_yet(run_magus, tiny_qwen2, tmp_path, monkeypatch):
    def said_of(name, *flags):
        (profile := tmp_path / "mine.toml").write_text(f'model.name = "{name}"')
        out = run_magus("doctor", "--profile", profile, *flags)[1]
        return next(line for line in out.splitlines() if line.startswith("model "))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    slow = shutil.copytree(tiny_qwen2, tmp_path / "models--our--slow/snapshots" / ("0" * 40))
    transformers.GPT2Config().save_pretrained(slow)
    (refs := slow.parents[1] / "refs").mkdir()
    (refs / "main").write_text(slow.name)
    (shutil.copytree(tiny_qwen2, damaged := tmp_path / "damaged") / "config.json").write_text("{")
    for name in (tiny_qwen2, slow, "our/slow", damaged):
        assert "(" not in said_of(name)
    bare = save_config(tmp_path / "bare", "Qwen/Qwen3.5-2B")
    assert "(a folder without weights)" in said_of(bare, "--model", bare)
    assert "(not downloaded yet)" in said_of("our/other")


@pytest.mark.parametrize("backend", ["auto", "torch", "onnx"])
def test_whisper_is_reported_where_it_runs(run_magus, tmp_path, backend):
    (profile := tmp_path / "mine.toml").write_text(f'model.backend = "{backend}"')
    out = run_magus("doctor", "--profile", profile)[1]
    row = next(line for line in out.splitlines() if line.startswith("speech "))
    with closing(Service(load_profile(profile))) as service:
        assert row.endswith(service.indexer.whisper.backend)
