"""The files to which the commands write their results."""

from pathlib import Path

import kernelry as kr


def require_writable(file: Path) -> None:
    """Fail now rather than after a long run, and leave any earlier report as it is."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        existed = file.exists()
        file.open("a").close()
        if not existed:
            file.unlink()
    except OSError as error:
        raise kr.InvalidArgumentError(f"cannot write {file}: {error.strerror}") from None
