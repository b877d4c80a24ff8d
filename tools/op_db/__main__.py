"""Run PyTorch's operator database on the device, forward and backward, and print the counts.

    python tools/op_db --backend webgpu --results webgpu.jsonl

With `--results`, a later run goes on where this one stopped, and repeats what failed.
"""

import argparse
import fnmatch
import functools
import gc
import json
import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from judging import VERDICTS, row_of
from operators import OPERATORS, core_operators


def _arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="operators, such as 'fft.*'")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--strided", action="store_true", help="make the inputs non-contiguous")
    parser.add_argument("--extremes", action="store_true", help="edge cases, forward only")
    parser.add_argument("--most", type=int, help="a seeded choice of so many samples of each")
    parser.add_argument("--share", type=int, help="a seeded choice of so many operators")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--results", type=Path, help="a file that keeps each operator's outcome")
    parser.add_argument("--host", action="store_true", help="also list what needed the host")
    return parser.parse_args()


def _rows(given):
    names = [name for name in OPERATORS if any(fnmatch.fnmatch(name, x) for x in given.patterns)]
    if given.share:
        names = random.Random(given.backend + given.dtype).sample(names, given.share)
    kept = (
        given.results.read_text().splitlines() if given.results and given.results.exists() else []
    )
    rows = {row["name"]: row for row in map(json.loads, kept)}
    done = {name for name, row in rows.items() if row["verdict"] not in ("error", "wrong")}
    task, left = functools.partial(row_of, given), [name for name in names if name not in done]
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        for row in (pool.map if given.jobs > 1 else map)(task, left):
            rows[row["name"]] = row
            if given.results:
                with given.results.open("a") as file:
                    print(json.dumps(row), file=file)
            for verdict, text in row["examples"].items():
                if verdict != "host" or given.host:
                    print(f"{verdict} {row['name']} ({row['samples'][verdict]}) {text}", flush=True)
    return [rows[name] for name in names if rows[name]["verdict"]]


def main():
    given = _arguments()
    gc.freeze()  # The database is large, and the collector need not walk it.
    rows = _rows(given)
    listed = [row for row in rows if not row["name"].startswith("core.")]
    operators = Counter(row["verdict"] for row in listed)
    samples = sum((Counter(row["samples"]) for row in listed), Counter())
    print(f"\n{given.dtype} on {given.backend}, PyTorch {torch.__version__}")
    print(f"{'':10}{'all':>8}", *(f"{verdict:>8}" for verdict in VERDICTS))
    for label, counts in ("operators", operators), ("samples", samples):
        print(f"{label:10}{counts.total():8}", *(f"{counts[verdict]:8}" for verdict in VERDICTS))
    print(f"{sum(row['by_shape'] for row in listed)} samples were judged by shape and dtype alone")
    if given.patterns == ["*"] and not given.share and given.dtype == "float32":
        met = [pair for row in rows for pair in row["core"].items()]
        passed = {name for name, good in met if good} - {name for name, good in met if not good}
        core = core_operators()
        print(
            f"Core ATen: {len(core & passed)} of {len(core)} on the device", *sorted(core - passed)
        )
    return int(any(row["verdict"] == "wrong" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
