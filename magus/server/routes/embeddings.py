"""/v1/embeddings."""

import base64
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from magus.server.errors import refused, require_model
from magus.server.gateway import TheGateway
from magus.server.responses import while_connected
from magus.server.schemas import Body, ContentPart, Text, require_within
from magus.server.worker_protocol import EmbeddingRequest
from magus_runtime.concurrency import check_cancelled, in_thread

router = APIRouter(prefix="/v1")

_MAX_INPUTS = 2048  # as at OpenAI
# As text, a data: URL or an upload's id would give a vector of nothing.
_MEDIA = re.compile(r"(?i:data:[\w/+.;=-]{0,256};base64,)|file-[0-9a-f]{32}\Z")


def _as_parts(given: object) -> object:
    def as_part(item: object) -> object:
        first = item[0] if isinstance(item, list) and item else item
        if isinstance(first, int):
            raise ValueError(
                "token ids are another model's, so send text; "
                "in LangChain, set check_embedding_ctx_length=False"
            )
        if not isinstance(item, str):
            return item
        kind = "image_url" if _MEDIA.match(item) else "text"
        return {"type": kind, kind: item}

    items = given if isinstance(given, list) else [given]
    return [*map(as_part, items[: _MAX_INPUTS + 1])]


class EmbeddingBody(Body):
    ignored = ("user",)
    model: Text = "magus"
    input: Annotated[
        list[ContentPart],
        Field(min_length=1, max_length=_MAX_INPUTS),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[str | ContentPart]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


@router.post("/embeddings")
async def embed(body: EmbeddingBody, request: Request, gateway: TheGateway) -> Response:
    profile, texts = gateway.profile, [part.text for part in body.input]
    if body.model != profile.long_video.retrieval:
        require_model(body.model, ("magus", "magus-base"))
    require_within("input", sum(len(text or "") for text in texts), profile.serve, "max_text_chars")
    if "" in texts:
        raise refused(f"input.{texts.index('')}", "it is empty")

    async def work() -> str:
        async with gateway.turn(texts.count(None)) as scope:
            inputs: list[str | Path] = [
                part.text or await scope.attachments.add(part.source or "", f"input.{at}")
                for at, part in enumerate(body.input)
            ]
            reply = await scope.call(EmbeddingRequest(inputs, body.dimensions), lambda *_: None)
            scope.note_latency("retrieval")
            return await in_thread(_as_json, reply, body)

    return Response(await while_connected(work(), request.receive), media_type="application/json")


def _as_json(reply: dict[str, Any], body: EmbeddingBody) -> str:
    """A vector at a time, since one call for a million numbers would hold the GIL for a second."""
    items = []
    for index, vector in enumerate(reply["vectors"].astype("<f4")):
        check_cancelled()
        is_packed = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
        items.append(json.dumps({"object": "embedding", "index": index, "embedding": embedding}))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply["num_tokens"])
    rest = {"model": body.model, "usage": usage, "magus": {"warnings": reply["warnings"]}}
    return f'{{"object": "list", "data": [{", ".join(items)}], {json.dumps(rest)[1:]}'
