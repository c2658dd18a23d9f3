"""The manual's commands, Python and profiles are run on tiny models, and its links are followed."""

import json
import re
import shlex
import shutil
import subprocess
import textwrap
from contextlib import ExitStack
from pathlib import Path

import mcp  # noqa: F401  # its client keeps the stderr of its import, and under capsys that is no file
import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from magus import profiles
from magus_runtime.media import save_media
from magus_runtime.media.clips import Sound
from tests.benchmark.test_benchmark import bench, quick_ceilings  # noqa: F401
from tests.helpers import printed, videos
from tests.helpers.serving import served

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
_OF_THE_SOURCE = ["architecture.md", "extending.md"]
_WITHOUT_EXAMPLES = {*_OF_THE_SOURCE, "CHANGELOG.md", "formats.md", "inputs.md", "search.md"}
_WITHOUT_EXAMPLES |= {"http.md"}  # its one example needs a Ray cluster
# They take minutes, a GPU, a person or another program. Most have a test or a step in CI.
_NOT_RUN = re.compile(
    r"pip|make|docker|vllm|bench/gpu_check|.*--replicas|magus (doctor --check|chat|mcp)"
)
_BRIEFLY = {"bench": ["--requests", "1", "--tokens", "2"]}


def tokens_of(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def commands_of(language, code):
    """In a `console` block, the lines without a prompt are output."""
    lines = code.replace("\\\n", "").splitlines()
    return lines if language == "sh" else [line[2:] for line in lines if line.startswith("$ ")]


@pytest.fixture(scope="module")
def sources():
    folders = ["magus", "runtime", "engines", "kernels", "csrc", "bench", "tests"]
    return [path for name in folders for path in (ROOT / name).rglob("*")]


@pytest.fixture
def desk(tmp_path, monkeypatch, generator_keys, tiny_vlm, tiny_siglip, photos):
    """The files that the examples name, and tiny models under the shipped profiles' names."""
    monkeypatch.chdir(tmp_path)
    for name in ("photo", "door", "before", "after"):
        Image.open(photos[0]).save(f"{name}.jpg")
    for folder in ("examples", "bench/labels"):
        shutil.copytree(ROOT / folder, folder)
    for folder in ("videos", "MME/existence"):
        Path(folder).mkdir(parents=True)
    for name in ("lecture.mp4", "clips.mp4", "videos/a.mp4"):
        videos.write(tmp_path / name, videos.scenes(("red", 2), ("blue", 2)))
    save_media(Sound(np.zeros(16_000, np.float32), 16_000), tmp_path, "talk")
    printed.page().save("receipt.jpg")
    printed.pdf(Path("report.pdf"), printed.manual(2))
    Path("lecture.srt").write_text(videos.srt((1, 3, "Taxes will fall.")))
    row = {"id": 1, "question": "Is it open?", "media": "door.jpg", "answer": "no"}
    Path("questions.jsonl").write_text(json.dumps(row))
    shutil.copy("door.jpg", "MME/existence/1.jpg")
    Path("MME/existence/1.txt").write_text("Is it a door?\tYes\nIs it a dog?\tNo\n")

    keys = {key: value for key, value in generator_keys.items() if "__" in key}
    keys |= {"model__name": tiny_vlm, "model__backend": "torch", "model__precision": "fp32"}
    keys |= {"model__video_frames": 2, "search__task": "answer", "search__depth": 1}
    keys |= {"search__advice_tokens": 3, "search__answer_tokens": 3, "long_video__over_s": 3}
    keys |= {"long_video__retrieval": tiny_siglip, "long_video__precision": "fp32"}
    shipped = profiles._shipped

    def tiny(_):
        data = shipped("small")
        for name, value in json.loads(json.dumps(keys, default=str)).items():
            section, key = name.split("__")
            data[section][key] = value
        return data

    monkeypatch.setattr(profiles, "_shipped", tiny)


@pytest.mark.usefixtures("desk", "bench")
@pytest.mark.parametrize("page", sorted(PAGES.keys() - _WITHOUT_EXAMPLES))
def test_the_examples_run(page, run_magus, monkeypatch, tiny_vlm):
    blocks = [(token.info, token.content) for token in tokens_of(PAGES[page]) if token.info]
    started, num_run = [], 0
    monkeypatch.setattr("magus.server.process.serve", lambda *given: started.append(given))

    def run_line(line):
        words = shlex.split(line, comments=True)
        with monkeypatch.context() as patch:
            while "=" in words[0]:
                patch.setenv(*words.pop(0).split("="))
            if words[0] == "curl":
                done = subprocess.run([*words, "--fail", "--noproxy", "*"], capture_output=True)
                assert b"event: result" in done.stdout
                return
            assert words[0] == "magus", line
            words = words[1 : words.index(">") if ">" in words else None]
            if "--model" in words and words[0] != "bench":  # where it may name a server's
                words[words.index("--model") + 1] = str(tiny_vlm)
            status, _, error = run_magus(*words, *_BRIEFLY.get(words[0], []))
        assert status == 0, f"{line}\n{error}"
        assert words[0] != "serve" or started.pop()

    with ExitStack() as stack:
        if page in ("serving.md", "bench.md"):  # the server that their clients talk to
            address = stack.enter_context(served("small")).url.removeprefix("http://")
            here = re.compile(r"(127\.0\.0\.1|localhost):8000")
            blocks = [(language, here.sub(address, code)) for language, code in blocks]
        for language, code in blocks:
            if language in ("sh", "console"):
                for line in commands_of(language, code):
                    if not _NOT_RUN.match(line):
                        run_line(line)
                        num_run += 1
            elif language == "python":
                exec(code, {})
                num_run += 1
            elif language == "toml":
                Path("mine.toml").write_text(code)
                profiles.load_profile("mine.toml")
                Path("mine.toml").write_text("")  # so that the commands get the tiny model
    assert num_run


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.+)", path.read_text())
        return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}

    parts = [part for token in tokens_of(PAGES[page]) for part in token.children or []]
    for link in filter(None, (part.attrs.get("href") or part.attrs.get("src") for part in parts)):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert link.startswith("https://") or target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", _OF_THE_SOURCE)
def test_the_named_files_exist(page, sources):
    names = re.findall(r"`([\w/]+(?:\.py|\.h|/))`", PAGES[page].read_text())
    known = "\n".join(f"{path}{'/' * path.is_dir()}" for path in [*sources, ROOT / "tests"]) + "\n"
    assert names
    assert [name for name in names if f"/{name}\n" not in known] == []


def test_the_excerpts_are_in_the_source(sources):
    texts = [path.read_text() for path in sources if path.suffix == ".py"]
    excerpts = [token.content for token in tokens_of(PAGES["extending.md"]) if token.info]
    assert excerpts
    for excerpt in excerpts:
        forms = [textwrap.indent(excerpt.rstrip(), " " * width) for width in (0, 4, 8)]
        assert any(form in text for form in forms for text in texts), excerpt
