"""`magus export`: a profile, its models and their engines, in one folder that needs no network."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w
import torch

from magus import bundle
from magus.bundle import ENGINES_FOLDER, MANIFEST_FILE, PROFILE_FILE, File, Manifest
from magus.export_folder import publishing
from magus.profile import MODEL_KEYS, ModelSettings, Profile
from magus_engines.backends import load_graph
from magus_engines.backends.building import keep_export
from magus_engines.cache import Bundled, EngineCache
from magus_engines.checkpoint import Checkpoint, ClipCheckpoint
from magus_engines.diffusion.repository import Repository
from magus_engines.errors import InputError
from magus_engines.gptq import require_precision
from magus_engines.graphs import clip
from magus_engines.graphs.layers import Weights
from magus_engines.graphs.spec import GraphSpec
from magus_engines.load import model_specs
from magus_engines.placement import Placement
from magus_engines.pretrained import explained
from magus_engines.progress import progress_bar
from magus_runtime.budget import GIB, MemoryBudget
from magus_runtime.hearing.sounds import Clap
from magus_runtime.hearing.speech import Whisper
from magus_runtime.shelf import Shelf


def export(profile: Profile, out: Path, generators: Sequence[str] = ()) -> list[str]:
    """Returns what the user should know of the bundle."""
    with publishing(Path(os.path.expanduser(out)).resolve()) as draft:
        exporter = _Exporter(profile, draft)
        exporter.add_models(generators)
        exporter.add_profile()
        exporter.add_manifest()
    return list(dict.fromkeys(exporter.warnings))


class _CopyingCache(EngineCache):
    """Engines are built in the usual cache, so that an export that is cut short loses none."""

    @contextmanager
    def use(self, key: str, build: Callable[[Path], object], *_: Any, **__: Any) -> Iterator[Path]:
        assert self.bundled is not None
        with super().use(key, build) as entry:
            _copy(entry, sorted(path.name for path in entry.iterdir()), self.bundled.engines / key)
            yield entry


class _Exporter:
    def __init__(self, profile: Profile, draft: Path) -> None:
        self._profile, self._draft = profile, draft
        limit_bytes = int(profile.runtime.engine_cache_gib * GIB)
        self._cache = _CopyingCache(limit_bytes, bundled=Bundled(draft / ENGINES_FOLDER, {}))
        self._digests: dict[str, str] = {}
        self.warnings: list[str] = []

    def add_models(self, generators: Sequence[str]) -> None:
        model, runtime, video = self._profile.model, self._profile.runtime, self._profile.long_video
        # All that can be refused comes before the minutes of building.
        targets, clip_targets = _targets(model, model.precision), _targets(model, video.precision)
        main, retrieval = Checkpoint.open(model.name), ClipCheckpoint.open(video.retrieval)
        require_precision(main, model.precision)
        for modality in dict.fromkeys(generators):
            with explained(name := self._profile.generators[modality]["name"], f"{modality}.name"):
                repository = Repository(name)
                folder = repository.folder
            _copy(folder, repository.file_names, self._draft / f"models/{modality}")
        self._add_listeners()

        for name, checkpoint in {"models/main": main, "models/retrieval": retrieval}.items():
            _copy(checkpoint.folder, checkpoint.file_names, self._draft / name)
            self._digests[name] = checkpoint.digest(self._cache)
        sizes = model.image_tokens, runtime.kv_pool_tokens, runtime.step_tokens
        for placement, is_here in targets:
            self._add_engines(model_specs(Weights(main, placement), *sizes), is_here)
        for placement, is_here in clip_targets:
            weights = Weights(retrieval, placement)
            self._add_engines([clip.frame_spec(weights), clip.text_spec(weights)], is_here)

    def _add_listeners(self) -> None:
        hearing, cpu = self._profile.hearing, torch.device("cpu")
        with closing(Shelf(MemoryBudget.of(cpu, None))) as shelf:
            Whisper(hearing.speech, shelf, cpu).save(self._draft / "models/speech")
            try:
                Clap(hearing.sound, shelf, cpu).save(self._draft / "models/sound")
            except InputError as error:  # as in a request, which goes on without it
                self.warnings.append(f"the bundle cannot name sounds: {error}")

    def _add_engines(self, specs: Sequence[GraphSpec], is_here: bool) -> None:
        for spec in specs:
            backend = spec.weights.placement.backend
            if backend == "tensorrt" or not is_here:  # for another card to build its own from
                keep_export(spec, self._cache)
            if is_here:
                with ExitStack() as resources:
                    load_graph(spec, self._cache, resources)
            else:
                self.warnings.append(
                    f"no {backend} engine can be built for a GPU here, so the first run on one "
                    "builds them from the bundle's graphs"
                )

    def add_profile(self) -> None:
        """It names a folder for a model that was left out too, so that nothing is ever fetched."""
        data = self._profile.model_dump(exclude_none=True, exclude={"bundle"})
        for name, (section, key) in MODEL_KEYS.items():
            data[section][key] = f"models/{name}"
        (self._draft / PROFILE_FILE).write_text(tomli_w.dumps(data), "utf-8")

    def add_manifest(self) -> None:
        draft, files = self._draft, {}
        paths = sorted(path for path in draft.rglob("*") if path.is_file())
        with progress_bar("Writing the checksums", len(paths)) as update:
            for path in paths:
                shutil.copymode(draft / PROFILE_FILE, path)  # safetensors keeps its files private
                file = File(size_bytes=path.stat().st_size, xxh128=bundle.checksum(path))
                files[path.relative_to(draft).as_posix()] = file
                update(advance=1)
        version = metadata.version("magus-runtime")
        manifest = Manifest(format=1, magus=version, files=files, weights=self._digests)
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", "utf-8")


def _targets(model: ModelSettings, precision: str) -> list[tuple[Placement, bool]]:
    """What the engines are for, and whether each can run here. The torch backend has none."""
    backend, device = model.backend, model.device
    try:
        placements = [Placement.resolve(backend, device, precision)]
    except InputError:
        is_for_gpu = re.fullmatch(r"cuda(:\d+)?", device) or (backend, device) == (
            "tensorrt",
            "auto",
        )
        if not is_for_gpu or backend == "native":
            raise
        return (
            [] if backend in ("auto", "torch") else [(Placement.absent(backend, precision), False)]
        )
    if (backend, placements[0].backend) == ("auto", "native"):
        with suppress(InputError):  # what `auto` picks on other processors
            placements.append(Placement.resolve("onnx", "cpu", precision))
    return [(placement, True) for placement in placements if placement.backend != "torch"]


def _copy(source: Path, names: Sequence[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
