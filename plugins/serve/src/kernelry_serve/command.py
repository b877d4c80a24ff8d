"""`kernelry serve`. Every command imports this file, so the server's libraries wait for its use."""

import ipaddress
from typing import Annotated

import typer

import kernelry as kr
from kernelry.authoring import require


def serve(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name or folder, a GGUF file or a trained folder.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        typer.Option(envvar="KERNELRY_API_KEY", help="What clients must send as their key."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model; MODEL unless given.")
    ] = None,
    slots: Annotated[int, typer.Option(min=1, help="The requests that run together.")] = 16,
    queue: Annotated[int, typer.Option(min=0, help="The requests that may wait for those.")] = 256,
    context: Annotated[
        int | None, typer.Option(min=2, help="The most tokens of a prompt and its reply.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="Pack float weights at load, to a format such as Q8_0.")
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(help="Run here, and not on KERNELRY_BACKEND or the best that starts."),
    ] = None,
) -> None:
    """Offer a language model over HTTP, with OpenAI's API."""
    import kernelry_nn as nn
    from kernelry_serve.application import make_application
    from kernelry_serve.server import Server, listen, url_of
    from kernelry_serve.service import Service

    key, name = _checked(api_key), name or model
    with listen(host, port) as listener:
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            warning = "whoever reaches this machine can use the model; set KERNELRY_API_KEY"
            typer.echo(f"warning: {warning}", err=True)
        if backend is not None:
            kr.set_backend(backend)
        loaded = nn.load(model, quantize=quantize)
        with nn.Engine(loaded.model, slots, context, loaded.tokenizer.size) as engine:
            device = kr.find_backend(kr.get_backend())
            # It runs every size of batch, for which a processor would need minutes.
            if device and device.buffer_kind != "numpy" and not device.emulated:
                engine.warm_up()
            service = Service(loaded, engine, queue)
            ready = (
                f"Serving {name} at {url_of(listener)} on {kr.get_backend()}, "
                f"with {engine.slots} slots of {engine.context} tokens and "
                f"{'an' if key else 'no'} API key. Ctrl-C stops it."
            )
            application = make_application(service, name, key)
            Server(application, lambda: typer.echo(ready), service.close).run([listener])


def _checked(key: str | None) -> str | None:
    if key is None:
        return None
    key = key.strip()  # One that was read from a file ends with its line.
    sendable = bool(key) and key.isascii() and key.isprintable()
    require(sendable, "the API key must be printable ASCII, and not empty")
    return key
