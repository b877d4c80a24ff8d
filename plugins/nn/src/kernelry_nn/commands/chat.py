"""`kernelry chat`: a conversation in the terminal."""

import contextlib
import importlib
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

import kernelry as kr
from kernelry_nn.commands import options
from kernelry_nn.conversation import Conversation
from kernelry_nn.engine.requests import Request
from kernelry_nn.errors import TextError
from kernelry_nn.sampling import Sampling
from kernelry_nn.text.reading import clean, piped_lines

_HELP = "Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves."


def chat(
    model: options.Model,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens of a reply.")] = None,
    temperature: options.Temperature = 0.8,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.05,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.DrawSeed = None,
    context: Annotated[
        int | None, typer.Option(help="The tokens to remember. By default, as many as fit.")
    ] = None,
    quantize: options.Quantize = None,
    backend: options.Backend = None,
) -> None:
    """Hold a conversation with a model. From a pipe, each line is a message."""
    from kernelry_nn.engine.engine import Engine
    from kernelry_nn.storage.loading import load

    sampling = Sampling(temperature, top_k, top_p, 1, seed, min_p, repetition_penalty)
    options.select_backend(backend)
    loaded = load(model, quantize=quantize)
    if not loaded.chat:
        raise TextError(f"{model} has no chat template; use `kernelry generate` to go on from text")
    with Engine(loaded.model, 1, context, loaded.tokenizer.size) as engine:
        conversation = Conversation(loaded, engine, system and clean(system))
        is_typed, refused = sys.stdin.isatty(), False
        if is_typed and kr.get_backend() != "cpu":
            engine.warm_up(wait=False)  # While the user types.
        lines = _typed_lines() if is_typed else piped_lines(sys.stdin.buffer)
        for line in filter(None, map(str.strip, lines)):
            if line == "/exit":
                break
            if line == "/clear":
                conversation.clear()
                continue
            try:
                _answer(conversation, line, tokens, sampling)
            except TextError as error:
                refused = True
                _note(f"error: {error}")
    if refused and not is_typed:
        raise typer.Exit(1)


def _note(text: str) -> None:
    typer.secho(text, err=True, dim=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` editing and a history.
    _note(_HELP)
    while True:
        try:
            yield clean(input("> "))
        except KeyboardInterrupt:
            _note(f"\n{_HELP}")
        except EOFError:
            print()
            return


def _answer(conversation: Conversation, line: str, tokens: int | None, sampling: Sampling) -> None:
    times, request = [time.perf_counter()], None
    try:
        request, forgotten = conversation.ask(
            line, tokens, sampling, lambda *_: times.append(time.perf_counter())
        )
        if forgotten:
            _note(f"[the context is full: the {forgotten} oldest messages are forgotten]")
        for piece in conversation.reply(request):
            print(piece, end="", flush=True)
        is_cut = request.finish == "length"
        remarks = ["cut at --tokens" if len(request.tokens) == tokens else "context full"] * is_cut
    except KeyboardInterrupt:
        remarks = ["stopped"]
    finally:
        if request is not None:
            request.cancel()
    print(flush=True)
    _note(f"[{'; '.join(remarks + (_speeds(request, times[:]) if request else []))}]")


def _speeds(request: Request, times: list[float]) -> list[str]:
    """`times` are those of the question, and of each token as it came."""
    count, found = min(len(request.tokens), len(times) - 1), []
    if count and times[count] > times[1]:
        found.append(f"{count} tokens, {(count - 1) / (times[count] - times[1]):.1f} tokens/s")
    if len(times) > 1:
        prompt = f"{len(request.prompt)} tokens ({request.reused} cached)"
        found.append(f"read {prompt} in {times[1] - times[0]:.2f} s")
    return found
