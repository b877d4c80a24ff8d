"""The examples in the manual and in docstrings run. Each page or package gets a process of its own,
since examples register kernels and select backends."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PACKAGES = sorted(
    file.parent for pattern in ("*", "plugins/*") for file in ROOT.glob(f"{pattern}/src/*/py.typed")
)
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

RUN_DOCSTRINGS = """
import doctest, importlib, sys
import numpy, kernelry

results = [
    doctest.testmod(importlib.import_module(name), extraglobs={"kr": kernelry, "np": numpy})
    for name in sys.argv[1:]
]
sys.exit(any(result.failed for result in results))
"""


def script_of(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, lines = page.read_text("utf-8"), []
    for block in FENCE.finditer(text):
        if block[2] == "python":
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(block[1]) for line in block[3].splitlines()]
    return "\n".join(lines)


def modules_with_examples(package):
    files = [file for file in sorted(package.rglob("*.py")) if ">>> " in file.read_text("utf-8")]
    paths = (file.relative_to(package.parent).with_suffix("") for file in files)
    return [".".join(path.parts).removesuffix(".__init__") for path in paths]


def run_python(*arguments, folder):
    done = subprocess.run(
        [sys.executable, "-X", "utf8", *arguments],
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert done.returncode == 0, done.stdout + done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(path):
    return path.name


@pytest.mark.parametrize("page", [*filter(script_of, PAGES)], ids=name_of)
def test_the_python_of_a_page_runs(page, tmp_path):
    script, folder = tmp_path / f"{page.stem}-md.py", tmp_path / "empty"
    script.write_text(script_of(page), "utf-8")
    folder.mkdir()
    run_python(script, folder=folder)


@pytest.mark.parametrize("package", [*filter(modules_with_examples, PACKAGES)], ids=name_of)
def test_the_docstring_examples_of_a_package_give_what_they_show(package, tmp_path):
    run_python("-c", RUN_DOCSTRINGS, *modules_with_examples(package), folder=tmp_path)


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in [*PAGES, *ROOT.glob("examples/*/README.md")]:
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
