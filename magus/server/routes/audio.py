"""/v1/audio/transcriptions."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from magus.profile import Profile
from magus.server.errors import refused, require_model
from magus.server.gateway import TheGateway
from magus.server.responses import AsciiJSONResponse, CancellableResponse, event, while_connected
from magus.server.upload_form import UploadForm, form_body
from magus.server.worker_protocol import TranscriptionRequest
from magus_engines.storage.files import open_privately
from magus_runtime.concurrency import in_thread
from magus_runtime.media.cue_formats import as_srt, as_vtt

router = APIRouter(prefix="/v1")

_MODELS = ("magus", "magus-base", "whisper-1")  # many clients can send only the last
_MEL_FRAMES_HZ = 100
_MAX_PROMPT_BYTES = 4096  # more than Whisper reads
_CHOICES = {  # the first of each is its default
    "response_format": ("json", "text", "srt", "vtt", "verbose_json"),
    "stream": ("false", "true"),
    "timestamp_granularities[]": ("segment",),
    "chunking_strategy": ("auto",),
}
_FIELDS: dict[str, Any] = {
    **{name: {"type": "string"} for name in ("model", "language", "prompt", "user")},
    **{name: {"type": "string", "enum": choices} for name, choices in _CHOICES.items()},
    "temperature": {"type": "number", "enum": [0]},
}


@router.post("/audio/transcriptions", openapi_extra=form_body(_FIELDS))
async def transcribe(request: Request, gateway: TheGateway) -> Response:
    content: list[bytes] = []
    kind = request.headers.get("content-type", "")
    form = UploadForm(kind, _FIELDS, content.append, _MAX_PROMPT_BYTES)
    async for chunk in request.stream():
        await in_thread(form.feed, chunk)
    name, fields = form.finish()
    fields = _checked(fields, gateway.profile)
    language = None if fields.get("language") == "auto" else fields.get("language")

    async def work(send: Callable[[str], None]) -> dict[str, Any]:
        sent: list[str] = []

        def add(delta: str) -> None:
            sent.append(delta)
            send(event({"type": "transcript.text.delta", "delta": delta}))

        async with gateway.turn(1) as scope:
            await in_thread(_write, path := await scope.attachments.folder() / "sound", content)
            asked = TranscriptionRequest(path, name, language, fields.get("prompt", "").strip())
            reply = await scope.call(asked, lambda _, cue: add(" " * bool(sent) + cue["text"]))
            scope.note_latency("speech")
        text = " ".join(cue.text for cue in reply["cues"])
        if rest := text.removeprefix("".join(sent)):
            add(rest)
        whole = {"text": text, "magus": {"warnings": reply["warnings"]}}
        send(event({"type": "transcript.text.done"} | whole) + "data: [DONE]\n\n")
        return reply | {"whole": whole}

    if fields["stream"] == "true":
        return CancellableResponse(work, gateway.profile.serve.keep_alive_s)
    reply = await while_connected(work(lambda _: None), request.receive)
    return await in_thread(_response, reply, fields["response_format"])


def _checked(fields: dict[str, str], profile: Profile) -> dict[str, str]:
    """With the defaults."""
    if (model := fields.get("model", _MODELS[0])) != profile.hearing.speech:
        require_model(model, _MODELS)
    chosen = {name: fields.get(name, choices[0]).lower() for name, choices in _CHOICES.items()}
    for name, choices in _CHOICES.items():
        if chosen[name] not in choices:
            raise refused(name.removesuffix("[]"), f"it can only be {' or '.join(choices)} here")
    if fields.get("temperature", "0").strip("0."):
        raise refused("temperature", "it can only be 0 here")
    if chosen["stream"] == "true" and chosen["response_format"] not in ("json", "text"):
        raise refused("stream", "it has no times, so response_format must be json or text")
    return fields | chosen


def _write(path: Path, content: list[bytes]) -> None:
    with open(path, "xb", opener=open_privately) as file:
        file.writelines(content)
    content.clear()


def _response(reply: dict[str, Any], form: str) -> Response:
    cues, whole = reply["cues"], reply["whole"]
    if form in ("text", "srt", "vtt"):
        text = {"text": lambda _: whole["text"] + "\n", "srt": as_srt, "vtt": as_vtt}[form](cues)
        headers = {"X-Magus-Warnings": json.dumps(reply["warnings"])} if reply["warnings"] else {}
        return Response(text, 200, headers, "text/vtt" if form == "vtt" else "text/plain")
    whole["usage"] = {"type": "duration", "seconds": math.ceil(reply["duration_s"])}
    if form == "verbose_json":
        whole |= {"task": "transcribe", "language": reply["language"]}
        whole["duration"] = reply["duration_s"]
        whole["segments"] = [
            {"id": number, "start": cue.start_s, "end": cue.end_s, "text": cue.text}
            | {"seek": round(cue.start_s * _MEL_FRAMES_HZ), "temperature": 0.0}
            | reply["scores"][cue]._asdict()
            for number, cue in enumerate(cues)
        ]
    return AsciiJSONResponse(whole)
