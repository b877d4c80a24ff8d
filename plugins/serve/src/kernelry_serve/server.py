"""The listening socket, and uvicorn on it until a signal comes."""

import asyncio
import errno
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

import kernelry as kr

GRACE_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    """Takes the port. Clients that come before the server runs wait for it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # A name with both kinds of address gets IPv4, which every client tries.
        family, *_, address = min(found, key=lambda each: each[0])
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"port {port} of {host} is in use; stop what has it, or give another --port"
        else:
            message = f"cannot listen on port {port} of {host!r}: {error}"
        raise kr.InvalidArgumentError(message) from None
    # Connections inherit it. Without it, a token waits until the one before is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """What clients take as their base URL."""
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    """At a signal, gives running requests some seconds to finish; at a second one, none.

    Args:
        started: Called once requests are answered and signals are handled.
        end_requests: Ends the requests that are left, each with an error for its client.
    """

    def __init__(
        self, application: ASGIApp, started: Callable[[], None], end_requests: Callable[[], None]
    ) -> None:
        # Clients must give up an idle connection before we do, or a request may meet its closing.
        super().__init__(
            uvicorn.Config(
                application, lifespan="off", ws="none", log_level="warning", timeout_keep_alive=120
            )
        )
        self._started, self._end_requests = started, end_requests
        self._hurried = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._started()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again at the end, before the engine could be closed.
        self._hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_the_rest())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_the_rest(self) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + GRACE_SECONDS
        while clock() < deadline and not self._hurried:
            await asyncio.sleep(0.05)
        self._end_requests()
        await asyncio.sleep(0.5)
        # These neither read their reply nor finish their request.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
