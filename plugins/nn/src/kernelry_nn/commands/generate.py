"""`kernelry generate`: streams text from a model."""

from typing import Annotated

import typer

from kernelry_nn import generation
from kernelry_nn.commands import options
from kernelry_nn.gpt import GPT
from kernelry_nn.text.chats import chat_prompt, until_end_of_reply
from kernelry_nn.text.reading import clean
from kernelry_nn.text.streaming import stream_after


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Option(help="The text to go on from.")],
    tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 200,
    temperature: options.Temperature = 0.8,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    beams: Annotated[int, typer.Option(max=256, help="Above 1, a beam search this wide.")] = 1,
    seed: options.DrawSeed = None,
    best: options.Best = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Do not put the prompt to a chat model as a user.")
    ] = False,
    backend: options.Backend = None,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    quantize: options.Quantize = None,
) -> None:
    """Print a prompt and the text that a model adds to it."""
    from kernelry_nn.storage.loading import load

    sampling = generation.Sampling(
        temperature, top_k, top_p, beams, seed, min_p, repetition_penalty
    )
    options.select_backend(backend)
    loaded = load(model, best=best, quantize=quantize)
    network, tokenizer, chat = loaded
    replying, prompt = chat and not raw, clean(prompt)
    if isinstance(network, GPT):
        network.merge_lora()
        prompt = chat_prompt(prompt) if replying else prompt
    if replying and not isinstance(network, GPT):
        given = loaded.encode_chat([{"role": "user", "content": prompt}])
        pieces = stream_after(tokenizer, (), generation.follow(loaded, given, tokens, sampling))
        prompt += "\n"
    else:
        pieces = generation.generate(network, tokenizer, prompt, tokens, sampling)
    if replying and tokenizer.end_token is None:
        pieces = until_end_of_reply(pieces)
    print(prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
