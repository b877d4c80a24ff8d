"""Assemble a portable kernel for an NVIDIA GPU, without one, and print its registers and spills.

    python tools/assemble_ptx.py BatchMatMul float16:4096,4096 float16:4096,4096

It needs clang, Debian's libclc and CUDA's ptxas. NVIDIA's driver has another front end than clang,
so the figures are a guide.
"""

import argparse
import json
import re
import runpy
import subprocess
import tempfile
from pathlib import Path

import kernelry as kr
import kernelry_portable as kp
from kernelry_opencl.dialect import OPENCL, for_nvidia
from kernelry_opencl.hopper import retargeted

LIBRARY = "/usr/lib/clc/nvptx64--nvidiacl.bc"


def assemble(source: str, clang: str, folder: Path) -> str:
    """Return what ptxas says of one program, with a count of the instructions that matter."""
    ptx = folder / "kernel.ptx"
    target = ["-target", "nvptx64-nvidia-nvcl", "-march=sm_80", "-Xclang", "-target-feature"]
    library = ["-Xclang", "+ptx70", "-Xclang", "-mlink-builtin-bitcode", "-Xclang", LIBRARY]
    command = [
        clang,
        "-x",
        "cl",
        "-cl-std=CL1.2",
        "-Dasm=__asm__",
        "-O3",
        "-S",
        "-w",
        *target,
        *library,
        "-",
        "-o",
        ptx,
    ]
    subprocess.run(command, input=source, text=True, check=True)
    # Only for this target does ptxas allow the shared memory that the driver does for all.
    text = re.sub(r"\.version .*\n\.target sm_80", ".version 8.0\n.target sm_90", ptx.read_text())
    threads = re.findall(r"reqd_work_group_size\((\d+)", source)[0]
    text = re.sub(r"(\.entry run\([^)]*\)\n)", rf"\1.reqntid {threads}\n", text)
    ptx.write_bytes(retargeted(text.encode()))
    command = ["ptxas", "-v", "-arch=sm_90a", ptx, "-o", folder / "kernel.cubin"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    found = re.findall(
        r"\b(mma|mma_async|ldmatrix|cp\.async\.cg|shfl|bar|[ls][dt]\.(?:global|shared)\S*)[.\s]",
        text,
    )
    return done.stdout + ", ".join(f"{found.count(op)} {op}" for op in sorted({*found}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel")
    parser.add_argument("inputs", nargs="+", metavar="DTYPE:SHAPE")
    parser.add_argument("--attrs", type=json.loads, help="as JSON")
    parser.add_argument("--script", help="a file to run first, which declares the kernel")
    parser.add_argument("--clang", default="clang")
    parser.add_argument("--keep", type=Path, help="a folder for the last program's PTX and cubin")
    given = parser.parse_args()
    if given.script:
        runpy.run_path(given.script)
    pairs = (each.split(":") for each in given.inputs)
    metas = [kr.Meta((*map(int, shape.split(",")),), getattr(kr, dtype)) for dtype, shape in pairs]
    sources: list[str] = []
    dialect = for_nvidia(OPENCL, (9, 0))

    def frame(listing: kp.Listing) -> str:
        sources.append(dialect.frame(listing))
        return sources[-1]

    noting = dialect.extended("opencl", frame=frame, has_short_shared=True)
    kp.source(given.kernel, metas, given.attrs, dialect=noting)
    with tempfile.TemporaryDirectory() as folder:
        for source in sources:
            print(assemble(source, given.clang, given.keep or Path(folder)))


if __name__ == "__main__":
    main()
