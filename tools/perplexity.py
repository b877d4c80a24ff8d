"""Compares our perplexity with llama-perplexity's, on files that llama-quantize makes.

    python tools/perplexity.py TEXT [--model NAME] [--formats Q4_K ...] [--backend cpu]

It needs llama.cpp on the PATH, and fails if a format is more than 1% off. llama-quantize gives
up the K formats for rows that are not a multiple of 256, so the model is first widened with zeros,
which leaves its logits as they were.
"""

import argparse
import collections
import dataclasses
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import kernelry as kr
import kernelry_nn as nn
from kernelry_nn.decoder.stored import BLOCKS, StoredTensor
from kernelry_nn.storage.gguf_writing import write_gguf

MIXED = "Q4_K_M"


def widened(config, tensors):
    def rounded(size, unit=256):
        return -(-size // unit) * unit

    group = config.heads // config.key_heads
    key_heads = rounded(config.key_heads, 256 // math.gcd(256, group * config.head_size))
    width = rounded(config.width)
    share = config.width / width  # The zeros lower each row's mean square by this.
    sizes = {"width": width, "hidden": rounded(config.hidden), "epsilon": config.epsilon * share}
    wide = dataclasses.replace(config, heads=group * key_heads, key_heads=key_heads, **sizes)

    def pad(tensor, shape):
        padding = [(0, new - old) for old, new in zip(tensor.shape, shape, strict=True)]
        scale = math.sqrt(share) if len(shape) == 1 else 1
        return StoredTensor(shape, "float32", lambda: np.pad(tensor.floats() * scale, padding))

    padded = {name: pad(tensors[name], shape) for name, shape in wide.shapes().items()}
    return wide, {n: x.converted("float16") if x.shape[1:] else x for n, x in padded.items()}


def llama(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def our_perplexity(loaded, text, context, chunks):
    """As llama.cpp counts it: over the second half of each chunk, which begins as a text does."""
    tokens = np.array(loaded.encode_prompt(text)[: context * chunks], np.int32).reshape(chunks, -1)
    prefix, half, losses = loaded.tokenizer.conventions.prefix, context // 2, []
    tokens[:, : len(prefix)] = prefix
    for row in tokens:
        logits = loaded.model.logits(loaded.model.hidden(kr.asarray(row[None]))[0, half:-1])
        losses.append(nn.cross_entropy(logits, kr.asarray(row[half + 1 :])).numpy())
    return math.exp(np.mean(losses))


def compare(file, options):
    command = (
        *("llama-perplexity", "-m", file, "-f", options.text, "--device", "none", "--no-warmup"),
        *("-c", options.context, "-b", options.context, "--chunks", options.chunks, "--no-escape"),
        *("-t", options.threads),
    )
    # llama.cpp sometimes exits before it has written the end of its log.
    outputs = (llama(*command) for _ in range(5))
    theirs = next(float(x) for output in outputs for x in re.findall(r"PPL = ([\d.]+)", output))
    loaded, text = (
        nn.load(file),
        options.text.read_text("utf-8")[: 20 * options.context * options.chunks],
    )
    ours = our_perplexity(loaded, text, options.context, options.chunks)
    formats = collections.Counter(x.format for x in loaded.model.tensors().values() if x.shape[1:])
    listed = ", ".join(f"{count} {name}" for name, count in formats.most_common())
    row = f"| {file.stem} | {listed} | {theirs:.3f} | {ours:.3f} | {ours / theirs - 1:+.2%} |"
    print(row, flush=True)
    return abs(ours / theirs - 1) <= 0.01 and (file.stem not in BLOCKS or file.stem in formats)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--formats", nargs="+", default=["F16", *BLOCKS, MIXED])
    parser.add_argument("--backend", default="cpu")
    for name, default in ("context", 256), ("chunks", 4), ("threads", 1):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    kr.set_backend(options.backend)
    model, tokenizer, _ = nn.load(options.model)
    print("| file | matrices | llama.cpp | kernelry | difference |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, kr.fallback("error"):
        source, agreed = Path(folder, "F16.gguf"), []
        write_gguf(source, *widened(model.config, model.tensors()), tokenizer)
        del model
        for form in options.formats:
            file = source.with_stem(form)
            if file != source:
                pure = ["--pure"] * (form != MIXED)
                llama("llama-quantize", *pure, source, file, form, options.threads)
            agreed.append(compare(file, options))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
