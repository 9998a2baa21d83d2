"""The HTTP interface of `slotseg review`. No request names a file: images go by their index."""

import io
import json
import socket
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn
from PIL import Image
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import escape_unprintable
from slotseg.editing.operations import Edit
from slotseg.editing.store import Section, StaleRevisionError
from slotseg.reporting.rendering import render_page
from slotseg.reporting.session import ReviewSession, ReviewState, UnknownImageError
from slotseg.reporting.tasks import TaskRunner

LOOPBACK_ADDRESS = "127.0.0.1"

# The port is not checked, since an SSH tunnel may forward another one.
_ALLOWED_HOSTNAMES = (LOOPBACK_ADDRESS, "localhost")
_MAX_BODY_BYTES = 2_000_000
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_ERROR_STATUS_CODES = {UnknownImageError: 404, StaleRevisionError: 409}

Task = Callable[[ReviewState], str]
"""A long operation on the current results and edits, which returns a sentence on its outcome."""


class _DecisionRequest(BaseModel):
    section: Section
    key: str
    value: bool | int | str | None


class _EditRequest(BaseModel):
    revision: str
    edit: Edit


class _TaskRequest(BaseModel):
    name: str


class _Endpoints:
    """The request handlers, which run in worker threads. A POST handler also gets the body."""

    def __init__(self, session: ReviewSession, tasks: Mapping[str, Task]) -> None:
        self._session = session
        self._tasks = tasks
        self._runner = TaskRunner()

    def get_page(self, _: Request) -> Response:
        title = self._session.read_state().job.index.title
        return HTMLResponse(render_page("review.html", title=title, page_data=None))

    def get_status(self, _: Request) -> Response:
        # The task is read first, so that a finished task comes with the version that it wrote.
        task = self._get_task_status()
        return _build_json_response({"task": task, "version": self._session.read_state().version})

    def get_catalog(self, _: Request) -> Response:
        return _build_json_response(self._session.read_state().build_catalog())

    def get_view(self, request: Request) -> Response:
        state = self._session.read_state()
        return _build_json_response(state.build_view(request.path_params["index"]))

    def get_preview(self, request: Request) -> Response:
        state = self._session.read_state()
        return _build_json_response(state.build_preview(request.path_params["index"]))

    def get_pixels(self, request: Request) -> Response:
        pixels = self._session.read_state().read_pixels(request.path_params["index"])
        buffer = io.BytesIO()
        # On loopback, compression would cost more time than it saves.
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=0)
        return Response(buffer.getvalue(), media_type="image/png")

    def post_decision(self, _: Request, body: bytes) -> Response:
        decision = _DecisionRequest.model_validate_json(body)
        self._session.set_decision(decision.section, decision.key, decision.value)
        return _build_json_response({})

    def post_edit(self, request: Request, body: bytes) -> Response:
        image_index = request.path_params["index"]
        edit_request = _EditRequest.model_validate_json(body)
        result = self._session.apply_edit(image_index, edit_request.revision, edit_request.edit)
        view = self._session.read_state().build_view(image_index)
        return _build_json_response(result._asdict() | {"view": view})

    def post_task(self, _: Request, body: bytes) -> Response:
        name = _TaskRequest.model_validate_json(body).name
        if name not in self._tasks:
            raise SlotsegError(f"There is no task {name!r}. Use one of: {', '.join(self._tasks)}.")
        state = self._session.read_state()
        self._runner.start_task(lambda: self._tasks[name](state))
        return _build_json_response(self._get_task_status())

    def _get_task_status(self) -> dict[str, Any] | None:
        status = self._runner.status
        return status._asdict() if status else None


def create_app(session: ReviewSession, tasks: Mapping[str, Task]) -> Starlette:
    """Returns the ASGI application for `session`, which can run `tasks` by name."""
    endpoints = _Endpoints(session, tasks)
    routes = [
        Route("/", endpoints.get_page),
        Route("/api/status", endpoints.get_status),
        Route("/api/catalog", endpoints.get_catalog),
        Route("/api/images/{index:int}", endpoints.get_view),
        Route("/api/images/{index:int}/preview", endpoints.get_preview),
        Route("/api/images/{index:int}/pixels", endpoints.get_pixels),
        _create_post_route("/api/images/{index:int}/edits", endpoints.post_edit),
        _create_post_route("/api/decisions", endpoints.post_decision),
        _create_post_route("/api/tasks", endpoints.post_task),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=_guard_request)],
        exception_handlers={SlotsegError: _handle_error, ValidationError: _handle_error},
        max_body_size=_MAX_BODY_BYTES,
    )


def serve_app(app: Starlette, listener: socket.socket) -> None:
    """Serves `app` on the listening socket `listener`, until the process is interrupted."""
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
    uvicorn.Server(config).run([listener])


def _create_post_route(path: str, handler: Callable[[Request, bytes], Response]) -> Route:
    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(handler, request, await request.body())

    return Route(path, handle_request, methods=["POST"])


async def _guard_request(request: Request, call_next: RequestResponseEndpoint) -> Response:
    """Refuses other sites' requests, whether direct (`Origin`) or by DNS rebinding (`Host`)."""
    host = request.headers.get("host", "")
    own_origin = f"http://{host}"
    if host.partition(":")[0] not in _ALLOWED_HOSTNAMES:
        response = _build_json_response({"error": f"The Host {host!r} is not allowed."}, 403)
    elif (origin := request.headers.get("origin", own_origin)) != own_origin:
        response = _build_json_response({"error": f"The Origin {origin!r} is not allowed."}, 403)
    else:
        response = await call_next(request)
    response.headers.update(_RESPONSE_HEADERS)
    return response


def _handle_error(_: Request, error: Exception) -> Response:
    message = str(error)
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        message = f"Invalid request field {'.'.join(map(str, problem['loc']))!r}: {problem['msg']}."
    status_code = _ERROR_STATUS_CODES.get(type(error), 400)
    return _build_json_response({"error": escape_unprintable(message)}, status_code)


def _build_json_response(content: object, status_code: int = 200) -> Response:
    # Unlike JSONResponse, this escapes the surrogates of file names that are not valid Unicode.
    text = json.dumps(content, separators=(",", ":"))
    return Response(text, status_code, media_type="application/json")
