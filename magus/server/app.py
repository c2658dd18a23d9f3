"""The routes, put together."""

from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from magus.server.errors import ApiError, as_api_error
from magus.server.gateway import Gateway, TheGateway
from magus.server.middleware import Guard
from magus.server.responses import error_response
from magus.server.routes import ask, audio, chat, completions, embeddings, files, library, responses

_STATIC = Path(__file__).with_name("static")

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(gateway: TheGateway) -> dict[str, str]:
    if gateway.backend.trouble():
        raise ApiError(503, "the model has failed, and the server is ending", "unhealthy")
    return {"status": "ok"}


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(gateway: TheGateway) -> dict[str, str]:
    if not gateway.is_ready:
        raise ApiError(503, "the models are loading", "not_ready")
    return await health(gateway)


@router.get("/metrics")
async def metrics(gateway: TheGateway) -> Response:
    return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(_STATIC / "index.html")


def make_app(gateway: Gateway, api_key: str | None, is_local: bool) -> FastAPI:
    async def refuse(_: Request, error: Exception) -> Response:
        response = error_response(as_api_error(error))
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    app = FastAPI(
        title="magus",
        version=version("magus-runtime"),
        docs_url=None,  # these two load their scripts from a CDN
        redoc_url=None,
        exception_handlers={HTTPException: refuse, RequestValidationError: refuse},
    )
    app.state.gateway = gateway
    app.include_router(router)
    for routes in (chat, responses, completions, ask, files, library, audio, embeddings):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_middleware(Guard, gateway, api_key, is_local)
    return app
