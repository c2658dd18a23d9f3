"""/v1/files."""

import asyncio
import operator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from magus.pipeline.inputs import Probed, probe
from magus.server.errors import ApiError, refused
from magus.server.gateway import Gateway, TheGateway
from magus.server.responses import while_connected
from magus.server.upload_form import UploadForm, form_body
from magus.server.uploads import About
from magus_engines.errors import InputError
from magus_runtime.concurrency import in_thread
from magus_runtime.media.saving import MIME_TYPES

router = APIRouter(prefix="/v1/files")

_SHOWN = ("id", "bytes", "created_at", "expires_at", "filename", "purpose", "status")
_PURPOSES = ("user_data", "vision", "assistants")
_LIFETIME, _ANCHOR = "expires_after[seconds]", "expires_after[anchor]"
_FRAMING_BYTES = 2**16  # of a form, around its file
_CHECK_BYTES = 2**24  # the most that arrive between two looks at the quota
_FIELDS = {
    "purpose": {"type": "string", "enum": _PURPOSES},
    _LIFETIME: {"type": "integer", "minimum": 1},
    _ANCHOR: {"type": "string"},
}


@router.post("", openapi_extra=form_body(_FIELDS))
async def upload(request: Request, gateway: TheGateway) -> dict[str, Any]:
    about = await _receive(request, gateway)
    gateway.index_uploads([about])
    return _shown(about, gateway)


@router.get("")
def list_files(
    gateway: TheGateway,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> dict[str, Any]:
    files = gateway.uploads.all()[:: 1 if order == "asc" else -1]
    if after:
        is_beyond = operator.gt if order == "asc" else operator.lt  # it may have been deleted
        files = [about for about in files if is_beyond(about["id"], after)]
    files = [about for about in files if purpose in (None, about["purpose"])]
    page = [_shown(about, gateway) for about in files[:limit]]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    bounds = {"first_id": first_id, "last_id": last_id, "has_more": len(files) > limit}
    return {"object": "list", "data": page} | bounds


@router.get("/{file_id}")
def retrieve(file_id: str, gateway: TheGateway) -> dict[str, Any]:
    return _shown(gateway.uploads.about(file_id), gateway)


@router.get("/{file_id}/content")
def content(file_id: str, gateway: TheGateway) -> FileResponse:
    """Only what magus wrote is given a type, so that no browser runs an upload."""
    about, path = gateway.uploads.about(file_id), gateway.uploads.root / file_id
    if about["purpose"] == "assistants_output":
        return FileResponse(path, media_type=MIME_TYPES[about["kind"]])
    return FileResponse(path, media_type="application/octet-stream", filename=file_id)


@router.delete("/{file_id}")
async def delete(file_id: str, gateway: TheGateway) -> dict[str, Any]:
    await asyncio.to_thread(gateway.uploads.delete, file_id)
    await gateway.stop_indexing(file_id)
    return {"id": file_id, "object": "file", "deleted": True}


def _shown(about: About, gateway: Gateway) -> dict[str, Any]:
    extras = {key: about.get(key) for key in ("kind", "duration_s", "pages")}
    extras["progress"] = gateway.progress.get(about["id"])
    details = {"object": "file", "status_details": about.get("status_details"), "magus": extras}
    return {key: about[key] for key in _SHOWN} | details


async def _receive(request: Request, gateway: Gateway) -> About:
    uploads, limits = gateway.uploads, gateway.profile.serve
    num_bytes = checked_bytes = 0

    def require_small(body_bytes: int) -> None:
        if body_bytes - _FRAMING_BYTES > limits.max_upload_gib * 2**30:
            raise ApiError(
                413,
                f"the file is larger than serve.max_upload_gib ({limits.max_upload_gib:g}); "
                "cut it into parts",
            )

    @cache
    def draft() -> BinaryIO:
        """Made for the first bytes, so that an idle upload costs nothing."""
        return held.enter_context(uploads.draft())

    def take(chunk: bytes) -> None:
        nonlocal checked_bytes
        require_small(num_bytes)
        if num_bytes > checked_bytes + min(checked_bytes + 2**20, _CHECK_BYTES):
            uploads.require_room(checked_bytes := num_bytes, draft().name)
        form.feed(chunk)

    async def probed() -> Probed:
        async with gateway.probing_turns:
            return await in_thread(probe, Path(draft().name), gateway.profile)

    # What it declares can get it refused early, but is not held against others.
    require_small(declared_bytes := int(request.headers.get("content-length", 0)))
    async with gateway.quota_turn:
        await in_thread(uploads.require_room, declared_bytes - _FRAMING_BYTES)
    held = ExitStack()
    try:
        content_type = request.headers.get("content-type", "")
        form = UploadForm(content_type, _FIELDS, lambda data: draft().write(data))
        async for chunk in request.stream():
            num_bytes += len(chunk)
            await in_thread(take, chunk)
        filename, fields = form.finish()
        purpose, lifetime_s = _settings(fields, limits.upload_days)
        await in_thread(lambda: draft().flush())
        try:
            kind, is_long, duration_s, num_pages = await while_connected(probed(), request.receive)
        except InputError as error:
            cause = str(error).replace(repr(draft().name), repr(filename))
            raise refused("file", cause) from error
        about: About = {"filename": filename, "purpose": purpose, "kind": kind}
        about |= {"duration_s": duration_s, "pages": num_pages}
        status = "uploaded" if is_long else "processed"
        about |= {"sha256": form.sha256.hexdigest(), "status": status}
        return await in_thread(uploads.publish, draft(), about, lifetime_s)
    finally:
        await asyncio.shield(asyncio.to_thread(held.close))


def _settings(fields: dict[str, str], max_days: float) -> tuple[str, int | None]:
    if (purpose := fields.get("purpose", _PURPOSES[0])) not in _PURPOSES:
        raise refused("purpose", f"use one of: {', '.join(_PURPOSES)}")
    if (seconds := fields.get(_LIFETIME)) is None:
        return purpose, None
    if not (seconds.isdecimal() and 0 < int(seconds) <= max_days * 86_400):
        raise refused("expires_after", f"give seconds, within serve.upload_days ({max_days:g})")
    return purpose, int(seconds)
