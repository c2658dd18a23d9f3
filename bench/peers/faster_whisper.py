"""faster-whisper in int8, in an environment of its own, whose Python runs this file.

That environment needs `faster-whisper`, and for the conversion `transformers` and `torch`.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Settings(NamedTuple):
    batch_size: int  # with 0, the sequential pipeline
    beam_size: int
    without_timestamps: bool


class FasterWhisper:
    def __init__(self, python: str, model: str, num_threads: int, scratch: Path) -> None:
        # Without -P, this file would shadow the package of its name.
        command = [python, "-P", __file__, model, str(scratch / "converted"), str(num_threads)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.versions: dict[str, str] = self._reply()

    def transcribe(self, path: Path, language: str | None, settings: Settings) -> str:
        print(json.dumps([str(path), language, settings]), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self._process.communicate()

    def _reply(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("faster-whisper has stopped; its error is above")
        return json.loads(line)


def _serve(name: str, folder: str, num_threads: str) -> None:
    import ctranslate2
    import faster_whisper

    copied = ["tokenizer.json", "preprocessor_config.json"]
    ctranslate2.converters.TransformersConverter(name, copy_files=copied).convert(
        folder, quantization="int8"
    )
    model = faster_whisper.WhisperModel(
        folder, "cpu", compute_type="int8", cpu_threads=int(num_threads)
    )
    versions = {package.__name__: package.__version__ for package in (faster_whisper, ctranslate2)}
    print(json.dumps(versions), flush=True)
    for path, language, settings in map(json.loads, sys.stdin):
        options = Settings(*settings)._asdict() | {"language": language, "vad_filter": True}
        if batch_size := options.pop("batch_size"):
            pipeline = faster_whisper.BatchedInferencePipeline(model)
            segments, _ = pipeline.transcribe(path, batch_size=batch_size, **options)
        else:
            segments, _ = model.transcribe(path, condition_on_previous_text=False, **options)
        print(json.dumps(" ".join(segment.text for segment in segments)), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
