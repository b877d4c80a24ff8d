"""The routes, as an ASGI application."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kernelry_serve.access import check_access
from kernelry_serve.errors import ApiError
from kernelry_serve.parameters import ChatParameters, Parameters, TextParameters, parse
from kernelry_serve.replies import ChatReply, TextReply
from kernelry_serve.service import Service

MOST_BODY_BYTES = 8 << 20

Endpoint = Callable[[Request], Awaitable[Response]]

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# The second keeps nginx from gathering the events.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_application(service: Service, name: str, key: str | None) -> Starlette:
    """Offers a model under a name. All but the health check needs the key, if there is one."""
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kernelry"}

    def check_name(asked: str | None) -> None:
        if asked not in (name, None):
            message = f"no model is named {str(asked)[:200]!r}; this server has {name!r}"
            raise ApiError(404, "model_not_found", message, "model")

    async def health(request: Request) -> Response:
        service.check_health()
        return JSONResponse({"status": "ok", "requests": service.taken})

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        check_name(request.path_params["name"])
        return JSONResponse(card)

    async def complete(kind: type[Parameters], form: type[TextReply], request: Request) -> Response:
        parameters = parse(await _read_body(request), kind)
        check_name(parameters.model)
        return _Answer(service, name, parameters, form)

    def guarded(method: str, path: str, endpoint: Endpoint) -> Route:
        async def checked(request: Request) -> Response:
            check_access(request.headers, key)
            return await endpoint(request)

        return Route(f"/v1/{path}", checked, methods=[method])

    routes = [
        Route("/health", health),
        guarded("GET", "models", models),
        guarded("GET", "models/{name:path}", model),
        guarded("POST", "completions", functools.partial(complete, TextParameters, TextReply)),
        guarded("POST", "chat/completions", functools.partial(complete, ChatParameters, ChatReply)),
    ]
    # Only what falls to `Exception` is logged.
    failures = ApiError, HTTPException, ClientDisconnect, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _error_response))


class _Answer(Response):
    """Makes a completion and sends it, for as long as the client is there."""

    def __init__(
        self, service: Service, name: str, parameters: Parameters, form: type[TextReply]
    ) -> None:
        self._service, self._name, self._parameters, self._form = service, name, parameters, form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the only message left to come is that the client has gone.
        leaving = asyncio.ensure_future(receive())
        try:
            done, _ = await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering in done:
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.complete(self._parameters) as completion:
            reply = self._form(self._name, completion)
            if self._parameters.stream:
                events = reply.events(
                    with_usage=bool(self._parameters.stream_options.include_usage)
                )
                stream = StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
                await stream.stream_response(send)
            else:
                await JSONResponse(await reply.whole())(scope, receive, send)


async def _read_body(request: Request) -> bytes:
    # Starlette's own limit answers in plain text, which clients cannot read as an error.
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        message = f"the body is larger than the limit of {MOST_BODY_BYTES >> 20} MiB"
        raise ApiError(413, "request_too_large", message)


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        paths = ", ".join(route.path_format for route in request.app.routes)
        message = f"{error.detail}: {request.method} {request.url.path[:200]}. There are {paths}"
        headers = error.headers
        error = ApiError(error.status_code, "unknown_url", message)
    elif not isinstance(error, ApiError):
        error = ApiError(500, "internal_error", "the server failed; its log has the cause")
    return JSONResponse(error.body(), error.status, headers or _ERROR_HEADERS.get(error.status))
