"""Compiler logs, made readable."""

import re

import kernelry as kr
from kernelry_portable.runtime.interface import Shader

# Clang and naga write "file:12:5", Mesa "0:12(5)", AMD and Apple "0:12:", NVIDIA "0(12)".
_LOCATION = re.compile(r":(\d+):\d+|\b0:(\d+)[(:]|\b0\((\d+)\)")
_LINES_SHOWN = 5


class CompileError(kr.BackendError):
    """A driver refused a shader."""


def compile_error(shader: Shader, log: str) -> CompileError:
    """Build the error for a compiler's log, with the source lines that the log points at."""
    lines = shader.source.split("\n")
    numbers = dict.fromkeys(int("".join(groups)) for groups in _LOCATION.findall(log))
    shown = [f"  line {n}: {lines[n - 1].strip()}\n" for n in numbers if 1 <= n <= len(lines)]
    quoted = "".join(shown[:_LINES_SHOWN])
    return CompileError(f"{shader.name} does not compile:\n{quoted}{log.strip()}")
