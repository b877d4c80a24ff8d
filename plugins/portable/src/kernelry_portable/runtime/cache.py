"""Results that outlive the process, such as compiled programs."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import kernelry as kr

_HEADER = b"kernelry cache 1\n"
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    """Return `KERNELRY_CACHE_DIR`, or else the user's cache folder. It may not exist yet.

    Raises:
        BackendError: If the user has no home folder, as under an arbitrary id in a container.
    """
    if chosen := os.environ.get("KERNELRY_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Not at the top: loading a plugin has to stay cheap.

    with contextlib.suppress(RuntimeError):
        # Older versions of platformdirs leave the "~" in, rather than raise.
        if (folder := platformdirs.user_cache_path("kernelry", appauthor=False)).is_absolute():
            return folder
    raise kr.BackendError("there is no home folder to keep caches in; set KERNELRY_CACHE_DIR")


class DiskCache:
    """Bytes by key, in a folder of `cache_folder()`.

    It never raises and never returns other bytes than were stored for the key: an entry that is
    damaged or unreadable is missing, and one that cannot be written is dropped. Processes may
    share it. Put everything that the value depends on in the key, driver versions too.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def load(self, key: str) -> bytes | None:
        """Return what was stored for the key, if anything."""
        try:
            entry = self._path(key).read_bytes()
        except (OSError, kr.BackendError):
            return None
        value = entry[len(_HEADER) + _DIGEST_BYTES :]
        return value if entry == _seal(key, value) else None

    def store(self, key: str, value: bytes) -> None:
        """Keep a value for the key, if the disk allows."""
        try:
            path = self._path(key)
        except kr.BackendError:
            return
        # Renaming is atomic, so another process sees the whole entry or none of it.
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_seal(key, value))
            draft.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return cache_folder() / self._name / _digest(key, b"").hex()


def _digest(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace") + b"\0" + value).digest()


def _seal(key: str, value: bytes) -> bytes:
    return _HEADER + _digest(key, value) + value
