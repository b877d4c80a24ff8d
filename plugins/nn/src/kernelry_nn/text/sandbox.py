"""The process in which chat templates run. It is started as a script, and imports only Jinja.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or from
filling the memory. Each line of input is a request, and each line of output an answer.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import os
import pathlib
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

_MOST_BYTES = 1 << 30


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(16)
def _compiled(source: str) -> jinja2.Template:
    """With the settings and the names that templates expect from `transformers`."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any], most_characters: int) -> dict[str, str]:
    try:
        text = _compiled(source).render(variables)
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # A template can raise anything.
        return {"error": str(error)[:500] or type(error).__name__}
    return {"text": text} if len(text) <= most_characters else {"error": "its text is too long"}


def main() -> None:
    """Answers until the input ends. A request that takes too long ends the process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(ImportError, ValueError, OSError):  # Only Linux has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    with pathlib.Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin:
            source, variables, seconds, most_characters = json.loads(line)
            # This timer needs no GIL, which one long operation would hold.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            answer = _answer(source, variables, most_characters)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
