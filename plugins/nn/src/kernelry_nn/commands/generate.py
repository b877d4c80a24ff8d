"""`kernelry generate`: streams text from a model."""

from typing import Annotated

import typer

from kernelry_nn import generation
from kernelry_nn.commands import options
from kernelry_nn.text.chats import chat_prompt, until_end_of_reply
from kernelry_nn.text.reading import clean


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Option(help="The text to go on from.")],
    tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many likeliest.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw among the likeliest that sum to this.")] = 1.0,
    beams: Annotated[int, typer.Option(max=256, help="Above 1, a beam search this wide.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Use the weights with the best validation loss.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Do not put the prompt to a fine-tuned model as a user.")
    ] = False,
    backend: options.Backend = None,
) -> None:
    """Print a prompt and the text that a model adds to it."""
    from kernelry_nn.storage.loading import load

    sampling = generation.Sampling(temperature, top_k, top_p, beams, seed)
    options.select_backend(backend)
    gpt, tokenizer, chat = load(model, best=best)
    gpt.merge_lora()
    replying = chat and not raw
    prompt = chat_prompt(clean(prompt)) if replying else clean(prompt)
    pieces = generation.generate(gpt, tokenizer, prompt, tokens, sampling)
    if replying and tokenizer.end_token is None:
        pieces = until_end_of_reply(pieces)
    print(prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
