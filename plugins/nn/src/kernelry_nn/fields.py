"""Settings from a model's files, checked as they are read."""

from collections.abc import Mapping
from typing import Any

import msgspec


def typed(settings: Mapping[str, Any], key: str, kind: Any) -> Any:
    """A setting as a type, which allows None if it may be absent. Raises ValueError, naming it."""
    try:
        return msgspec.convert(settings.get(key), kind, strict=False)
    except msgspec.ValidationError as error:
        problem = f"is {settings[key]!r:.80} ({error})" if key in settings else "is missing"
        raise ValueError(f"its {key} {problem}") from error
