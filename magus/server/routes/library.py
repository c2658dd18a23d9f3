"""Looking into uploads: /v1/find, and each one's thumbnails and transcript."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from magus.library.hits import SOURCES, Source, kinds_with
from magus.profile import SearchOptions
from magus.server import thumbnails
from magus.server.errors import ApiError
from magus.server.gateway import TheGateway
from magus.server.responses import CancellableResponse, event, while_connected
from magus.server.schemas import Body, Text, require_within
from magus.server.worker_protocol import FindRequest, TranscriptRequest
from magus_engines.errors import InputError
from magus_runtime.concurrency import in_thread

router = APIRouter(prefix="/v1")

_MAX_CUES = 5000  # of one reply; encoding more would hold up the loop
_MAX_IDS = 4096  # so that no more are parsed; runtime.max_files is the limit that counts


class FindBody(Body):
    ignored = ("user",)
    query: Text | None = None
    like: str | None = None  # a picture, as a file's id or a URL
    files: Annotated[list[Text], Field(max_length=_MAX_IDS)] | None = None
    sources: list[Source] = Field(list(SOURCES), min_length=1, max_length=len(SOURCES))
    top: int = Field(10, ge=1, le=100)
    stream: bool = False
    encoding: Text | None = None
    language: Text | None = None


@router.post("/find")
async def find(body: FindBody, gateway: TheGateway) -> Response:
    uploads, profile = gateway.uploads, gateway.profile
    options = SearchOptions(encoding=body.encoding, language=body.language)
    require_within("query", len(body.query or ""), profile.serve, "max_text_chars")

    def listed() -> list[dict[str, Any]]:
        if body.files is not None:
            return list(map(uploads.about, dict.fromkeys(body.files)))
        kinds = kinds_with(body.sources if body.like is None else ["seen"])
        own = (about for about in uploads.all()[::-1] if about["purpose"] != "assistants_output")
        return [about for about in own if about["kind"] in kinds]

    async def work(send: Callable[[str], None]) -> dict[str, Any]:
        def tell(name: str, fields: dict[str, Any]) -> None:
            send(event({"done": fields["done"], "total": fields["total"]}, name))

        paths, warnings = [], []
        async with gateway.turn(len(body.files or ())) as scope:
            like = None if body.like is None else await scope.attachments.add(body.like, "like")
            for about in await asyncio.to_thread(listed):
                if about["status"] == "uploaded" and body.files is None:
                    warnings.append(f"{about['id']} is still being indexed, and was not searched")
                    continue
                with suppress(ApiError):  # it was deleted meanwhile
                    paths.append(await scope.attachments.add(about["id"], "files"))
            asked = FindRequest(body.query, like, paths, body.sources, body.top, options)
            found = await scope.call(asked, tell)
        hits = await asyncio.to_thread(scope.attachments.renamed, found["hits"])
        reply = {"object": "list", "data": hits, "warnings": warnings + found["warnings"]}
        send(event(reply, "result"))
        return reply

    return CancellableResponse(work, profile.serve.keep_alive_s if body.stream else None)


@router.get("/files/{file_id}/transcript")
async def transcript(
    file_id: str,
    gateway: TheGateway,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=_MAX_CUES)] = _MAX_CUES,
    encoding: str | None = None,
    language: str | None = None,
) -> Response:
    gateway.require_ready()
    options = SearchOptions(encoding=encoding, language=language)
    about = await asyncio.to_thread(gateway.uploads.about, file_id)

    async def work(_: object) -> dict[str, Any]:
        with gateway.admission():
            async with gateway.turn(1) as scope:
                path = await scope.attachments.add(about["id"], "file_id")
                asked = TranscriptRequest(path, slice(offset, offset + limit), options)
                return {"object": "list"} | await scope.call(asked, lambda *_: None)

    return CancellableResponse(work)


@router.get("/files/{file_id}/thumbnail")
async def thumbnail(
    file_id: str,
    request: Request,
    gateway: TheGateway,
    time_s: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
    page: Annotated[int | None, Query(ge=1)] = None,
    size_px: Annotated[int, Query(ge=16, le=2048)] = 320,
) -> Response:
    def render() -> bytes:
        with gateway.uploads.using(file_id) as (path, about):
            try:
                return thumbnails.thumbnail(path, about["kind"], time_s, page, size_px)
            except InputError as error:
                raise ApiError(400, str(error).replace(str(path), file_id)) from error

    async def work() -> bytes:
        async with gateway.thumbnail_turns:
            return await in_thread(render)

    with gateway.admission():
        return Response(await while_connected(work(), request.receive), media_type="image/jpeg")
