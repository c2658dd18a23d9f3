"""/v1/ask and /v1/images/generations."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from magus.pipeline.outputs import Outputs
from magus.pipeline.request import AskRequest
from magus.server import conversation, markdown
from magus.server.errors import refused, require_model
from magus.server.gateway import TheGateway
from magus.server.responses import CancellableResponse, event
from magus.server.schemas import AskBody, ImageBody, require_within, texts_of

router = APIRouter(prefix="/v1")


@router.post("/ask")
async def ask(body: AskBody, request: Request, gateway: TheGateway) -> Response:
    settings = gateway.profile.search_with(body.options(gateway.profile.serve))
    earlier = [part for message in body.history for part in message.parts]
    body.require_short([body.question, *texts_of(body.history)], gateway.profile.serve)
    num_files = len(body.media) + sum(part.type != "text" for part in earlier)

    async def work(send: Callable[[str], None]) -> dict[str, Any]:
        async with gateway.turn(num_files) as scope:
            attachments, tokens = scope.attachments, list[str]()
            history = await conversation.turns_of(body.history, "history", attachments, True)
            media = [await attachments.add(s, f"media.{i}") for i, s in enumerate(body.media)]
            asked = AskRequest(
                body.question,
                settings,
                media,
                body.choices,
                Outputs(await attachments.folder()),
                ignore_eos=body.ignore_eos,
                is_conversation=body.conversational,
                streams=body.stream,
                history=history,
            )

            def listen(name: str, fields: dict[str, Any]) -> None:
                if name == "token" and body.markdown:
                    tokens.append(fields["text"])
                send(event({key: it for key, it in fields.items() if key != "usage"}, name))

            async with markdown.following(tokens, lambda fields: send(event(fields, "markdown"))):
                reply = await scope.search(asked, listen, request)
        del reply["is_cut_off"]
        if body.markdown:
            reply["markdown"] = await asyncio.to_thread(markdown.elements_of, reply["text"])
        send(event(reply, "result"))
        return reply

    return CancellableResponse(work, gateway.profile.serve.keep_alive_s if body.stream else None)


@router.post("/images/generations")
async def generate_images(body: ImageBody, request: Request, gateway: TheGateway) -> Response:
    require_model(body.model, ("magus",))
    size = f"{gateway.profile.image.width}x{gateway.profile.image.height}"
    if body.size not in ("auto", size):
        raise refused("size", f"this server's profile makes images of {size}")
    settings = gateway.profile.search_with(body.options(gateway.profile.serve))
    require_within("prompt", len(body.prompt), gateway.profile.serve, "max_text_chars")
    first_seed = secrets.randbits(63) if body.seed is None else body.seed

    async def work(_: object) -> dict[str, Any]:
        images, warnings = [], list[str]()
        async with gateway.turn(0) as scope:
            for seed in range(first_seed, first_seed + body.n):
                own = settings.replaced({"task": "image", "plan_only": False, "seed": seed})
                asked = AskRequest(
                    body.prompt, own, outputs=Outputs(await scope.attachments.folder())
                )
                if body.response_format == "url":
                    reply = await scope.search(asked, lambda *_: None, request)
                else:
                    reply = await scope.run(asked, lambda *_: None)
                (made,), warnings = reply["artifacts"], warnings + reply["warnings"]
                if "path" in made:
                    content = await asyncio.to_thread(Path(made["path"]).read_bytes)
                    made["b64_json"] = base64.b64encode(content).decode()
                shown = {"revised_prompt": made["prompt"], "score": made["score"]}
                images.append({body.response_format: made[body.response_format]} | shown)
        extras = {
            "size": size,
            "output_format": "png",
            "magus": {"warnings": [*dict.fromkeys(warnings)]},
        }
        return {"created": int(time.time()), "data": images} | extras

    return CancellableResponse(work)
