"""`kernelry export`: writes a model for transformers, peft or llama.cpp."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import kernelry as kr
from kernelry.authoring import require
from kernelry_nn.commands import options


class DtypeName(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def export(
    model: options.Model,
    out: Annotated[Path, typer.Option(help="A new folder, or a file whose name ends in .gguf.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the adapters of --lora, for peft.")
    ] = False,
    dtype: Annotated[
        DtypeName | None, typer.Option(help="float32 in a folder, float16 in GGUF, unless given.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="For GGUF: Q8_0, Q6_K, Q5_K, Q5_0, Q4_K or Q4_0.")
    ] = None,
    best: options.Best = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export.")
    ] = False,
) -> None:
    """Write a model as a folder for transformers, an adapter for peft, or GGUF for llama.cpp."""
    from kernelry_nn.decoder.capacity import size_in_words
    from kernelry_nn.decoder.quantizing import format_named
    from kernelry_nn.export import forms
    from kernelry_nn.export.placing import placed
    from kernelry_nn.storage.loading import load, models_under

    is_gguf = out.suffix.lower() == ".gguf"
    require(is_gguf or quantize is None, "--quantize is for GGUF; end the name of --out in .gguf")
    require(not (is_gguf and adapter), "--adapter writes a folder, and not a GGUF file")
    form = None if quantize is None else format_named(quantize)
    floats = str(dtype or ("float16" if is_gguf else "float32"))
    with (
        kr.use_backend("cpu"),
        placed(out, inputs := models_under(model), is_file=is_gguf, overwrite=overwrite) as path,
    ):
        loaded = load(model, best=best)
        if is_gguf:
            forms.write_gguf(path, loaded, floats, form)
        elif adapter:
            forms.write_adapter(path, loaded, floats, _base_for_peft(inputs))
        else:
            forms.write_folder(path, loaded, floats)
        size = sum(file.stat().st_size for file in ([path] if is_gguf else path.iterdir()))
    reader = "llama.cpp" if is_gguf else "peft" if adapter else "transformers"
    typer.echo(f"Wrote {out} ({size_in_words(size)}) for {reader}.")


def _base_for_peft(inputs: list[Path]) -> str | None:
    """None for a base that is a run or a GGUF file, which has to be exported too."""
    from kernelry_nn.storage import hub
    from kernelry_nn.storage.checkpoint import Checkpoint
    from kernelry_nn.storage.loading import base_of

    if len(inputs) == 2 and (inputs[1] / hub.CONFIG).exists():
        return base_of(Checkpoint.open(inputs[0]))[1]
    return None
