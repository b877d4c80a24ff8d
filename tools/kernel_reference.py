"""Print docs/kernels.md from the registry. `make docs` runs this."""

import json
import re
import subprocess
import sys
from collections import Counter, defaultdict

import kernelry as kr

INTRODUCTION = """\
# Kernel reference

Generated from the registry by `make docs`. Call a kernel with
`kr.run_kernel(name, inputs, attrs)`; `kernelry kernels` lists those of your own installation.

A backend has a kernel as **native** code of its own, as **portable** code in the
[kernel language](kernel-language.md), as a **composite** of other kernels, or only as a
**fallback** to `cpu`. `kr.explain` tells what runs for one call. An input marked `?` is optional,
and one marked `*` is a list.
"""
KINDS = ("native", "portable", "composite", "fallback", "unsupported")


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def describe(spec: kr.Spec, provision: dict[str, str]) -> list[str]:
    inputs = [each.name + "*" * each.is_list + "?" * each.optional for each in spec.inputs]
    attrs = [
        name if attribute.required else f"{name}={attribute.default!r}"
        for name, attribute in spec.attrs.items()
    ]
    signature = "; ".join(filter(None, (", ".join(inputs), ", ".join(attrs))))
    summary = re.sub(r"`+", "`", " ".join((spec.__doc__ or "").split("\n\n")[0].split()))
    by_kind = defaultdict(list)
    for backend, kind in provision.items():
        by_kind[kind].append(backend)
    usual = max(by_kind, key=lambda kind: len(by_kind[kind]))
    others = [f"{kind} on {', '.join(names)}" for kind, names in by_kind.items() if kind != usual]
    gradient = "yes" if kr.get_gradient(spec) else "by its composite" * bool(kr.get_composite(spec))
    meaning = summary.replace("|", "\\|")
    return [f"`{spec.name}({signature})`", meaning, "; ".join([usual, *others]), gradient]


def main() -> None:
    listing = subprocess.check_output([sys.executable, "-m", "kernelry", "kernels", "--json"])
    provisions: dict[str, dict[str, str]] = json.loads(listing)
    coverage = []
    for backend in kr.backends():
        counts = Counter(row[backend.name] for row in provisions.values())
        coverage.append([f"`{backend.name}`", *(str(counts[kind]) for kind in KINDS)])
    families = defaultdict(list)
    for spec in kr.kernel_specs():
        package, *_, family = spec.function.__module__.split(".")
        title = family.capitalize() if package == "kernelry" else f"The {package[9:]} plugin"
        families[package, title].append(describe(spec, provisions[spec.name]))
    print(f"{INTRODUCTION}\n## Coverage\n\n{table(['backend', *KINDS], coverage)}", end="")
    for (_, title), rows in sorted(families.items()):
        print(f"\n## {title}\n\n{table(['kernel', 'meaning', 'how', 'gradient'], rows)}", end="")


if __name__ == "__main__":
    main()
