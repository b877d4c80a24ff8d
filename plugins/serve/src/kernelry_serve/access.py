"""Who may use the server."""

import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from kernelry_serve.errors import ApiError

_THIS_MACHINE = {"localhost", "127.0.0.1", "::1"}


def check_access(headers: Headers, key: str | None) -> None:
    """Raises an `ApiError` unless the request has the key, or none is needed."""
    if key is None:
        # Any page that the user opens can post to loopback. Its browser then names it.
        if _is_foreign_page(headers.get("origin", "")):
            message = "a web page from another machine can use only a server that has an API key"
            raise ApiError(403, "foreign_origin", message)
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time does not even tell the key's.
    if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given.strip()), _digest(key)):
        message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
        raise ApiError(401, "invalid_api_key", message)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _is_foreign_page(origin: str) -> bool:
    try:
        page = urlsplit(origin)
    except ValueError:
        return True
    return origin == "null" or (
        page.scheme.startswith("http") and page.hostname not in _THIS_MACHINE
    )
