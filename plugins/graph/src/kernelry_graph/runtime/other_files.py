"""Files that people take for a model's graph, and what to do with each."""

import re
from pathlib import Path

_EXPORT = "export the model to ONNX and give that file to `kernelry run`"
_GENERATE = "for a language model, give its folder to `kernelry generate`"
_SAFETENSORS = f"a safetensors file: weights without a graph; {_GENERATE}, or else {_EXPORT}"
_GGUF = (
    "a GGUF file: a language model's weights without a graph; `kernelry generate` takes the "
    "Hugging Face folder that it was made from, and `kernelry run` that model's ONNX export"
)
_PYTORCH = (
    "a PyTorch checkpoint: open it with torch.load and run its model on the device 'kernelry', "
    "or write it with torch.onnx.export and give that file to `kernelry run`"
)
_MANIFEST = (
    "a weights manifest with no graph; `kernelry run` takes a model.json that has a "
    "modelTopology, as tensorflowjs_converter writes it"
)
_SHARDS = f"the manifest of sharded weights, with no graph; {_GENERATE}, or else {_EXPORT}"

_ONNX_TEXT = "an ONNX model as text; convert it with onnx.save(onnx.load(FILE), 'model.onnx')"

_BEGINNINGS = {
    rb"GGUF": _GGUF,
    rb'.{4}\0{4}\{\s*["}]': _SAFETENSORS,
    rb"PK\x03\x04.{26}[^\0]{0,300}?/(data\.pkl|data/|\.data/|code/|archive_format)": _PYTORCH,
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9c": _PYTORCH,
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not the JSON or model that it shows",
    rb"\x93NUMPY": "a NumPy array; name the model first, and give the array with --input",
    rb'\s*(<\s*ir_version:|ir_version:|\{\s*"ir_?[vV]ersion")': _ONNX_TEXT,
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb".{4}ORTM": "a model in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb'\s*\{.*?"weight_map"': _SHARDS,
    rb'\s*\[\s*\{.*?"(paths|weights)"': _MANIFEST,
}
_SUFFIXES = {".safetensors": _SAFETENSORS, ".gguf": _GGUF, ".pt": _PYTORCH, ".pth": _PYTORCH}
_COMPANION = re.compile(r"(.+\.onnx)[._].+")  # External data, or a voice's settings.
_WEIGHTS_IN_A_FOLDER = ("*.safetensors", "*.gguf", "*.pt", "*.pth", "pytorch_model.bin")

WEIGHTS_MANIFEST = f"this is {_MANIFEST}"


def by_contents(file: Path) -> str | None:
    """Say what a file is, if its first bytes show that it is no graph."""
    with file.open("rb") as stream:
        head = stream.read(4096)
    kinds = (kind for mark, kind in _BEGINNINGS.items() if re.match(mark, head, re.DOTALL))
    return next((f"this is {kind}" for kind in kinds), None)


def by_name(file: Path) -> str | None:
    """Say what a file is by its name, for one that has failed to open."""
    if (found := _COMPANION.fullmatch(file.name)) and file.with_name(found[1]).is_file():
        return f"this belongs to the model {found[1]}; name that file"
    kind = _SUFFIXES.get(file.suffix.lower())
    return kind and f"this is {kind}"


def in_folder(folder: Path) -> str | None:
    """Say what weights a folder holds, for one without a graph."""
    for file in (file for pattern in _WEIGHTS_IN_A_FOLDER for file in sorted(folder.glob(pattern))):
        if file.is_file() and (kind := by_contents(file)):
            return f"the folder has no graph, but has {file.name}, and {kind}"
    return None
