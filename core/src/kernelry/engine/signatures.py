"""Saying so when an author's function does not take what the engine passes it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from kernelry.errors import RegistryError


def misfit(
    function: Callable[..., Any], role: str, parameters: Sequence[str]
) -> RegistryError | None:
    """The error for a function that cannot be called with these parameters, by position."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError as error:
        name = getattr(function, "__name__", type(function).__name__)
        return RegistryError(
            f"{role} is called as {name}({', '.join(parameters)}), which does not fit its "
            f"parameters: {error}. Attributes are in call.attrs"
        )
    return None
