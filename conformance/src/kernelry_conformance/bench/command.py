"""The `kernelry bench` command."""

import dataclasses
import json
import platform
from pathlib import Path
from typing import Annotated, Any

import typer

import kernelry as kr
from kernelry_conformance.bench.suite import HOST_BACKENDS, Row, Suite
from kernelry_conformance.bench.sweep import summarise
from kernelry_conformance.bench.timing import Measurement, measure
from kernelry_conformance.report_files import require_writable

FORMAT_VERSION = 1


def bench(
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Time only this backend. May be repeated."),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Only rows whose name has this. May be repeated."),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="PEER", help="Leave out a peer, such as tinygrad. May be repeated."),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For a plugin's rows, such as models=FOLDER."),
    ] = None,
    small: Annotated[
        bool | None,
        typer.Option("--small/--full", help="Shrink the work. The default without a real GPU."),
    ] = None,
    host: Annotated[
        bool,
        typer.Option("--host", help="The rows for a machine with no GPU, on llvm, at full size."),
    ] = False,
    sweep: Annotated[
        int,
        typer.Option(metavar="N", min=0, help="In place of the rows, N random shapes a family."),
    ] = 0,
    seed: Annotated[int, typer.Option(help="Seeds the sweep's shapes.")] = 0,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")
    ] = None,
) -> None:
    """Time each backend beside PyTorch and tinygrad, checking every result first."""
    if host and sweep:
        raise kr.InvalidArgumentError("--host has no sweep; use --sweep N --backend llvm --full")
    if host and (others := [name for name in backend or [] if name not in HOST_BACKENDS]):
        raise kr.InvalidArgumentError(
            f"--host times {' and '.join(HOST_BACKENDS)}, not {others[0]}"
        )
    devices = _start(backend or (["llvm"] if host else None))
    if small is None:
        small = not host and all(
            each.emulated or each.buffer_kind == "numpy" for each in devices.values()
        )
    if any("=" not in each for each in option or []):
        raise kr.InvalidArgumentError(f"each --option is KEY=VALUE, not {option}")
    suite = Suite(small, dict(each.split("=", 1) for each in option or []), [], sweep, seed)
    kr.call_hook("kernelry_benchmarks", suite=suite)
    offered = [
        each
        for each in suite.rows
        if (each.host if host else (each.family is not None and not each.host) == bool(sweep))
        and (each.backends is None or any(name in each.backends for name in devices))
    ]
    parts = [part.lower() for part in row or [""]]
    rows = [each for each in offered if any(part in each.name.lower() for part in parts)]
    if not rows:
        names = "".join(f"\n  {each.name}" for each in offered)
        raise kr.InvalidArgumentError(f"no row matches these names and backends; there are:{names}")
    peers = sorted({name for each in suite.rows for name in each.peers})
    if unknown := [name for name in without or [] if name not in peers]:
        typer.echo(f"no row has the peer {unknown[0]!r}; there are: {', '.join(peers)}", err=True)
    if json_file is not None:
        require_writable(json_file)
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "system": platform.platform(),
        "small": small,
        "devices": {name: each.device_name for name, each in devices.items()},
        "rows": [],
        **({"seed": seed} if sweep else {}),
        **({"threads": suite.threads} if host else {}),
    }
    for name, each in devices.items():
        typer.echo(
            f"{name}: {each.device_name}{' (software: says nothing of speed)' * each.emulated}"
        )
    if host:
        typer.echo(f"Threads for each contender: {suite.threads}")
    typer.echo("Median time a run, the samples' spread, and speed relative to each peer.")
    for each_row in rows:
        report["rows"].append(_run_row(each_row, list(devices), without or []))
        if family := each_row.family:
            done = [each for each in report["rows"] if each["family"] == family]
            report.setdefault("families", {})[family] = summarise(done)
            if len(done) == sum(each.family == family for each in rows):
                _show_families({family: report["families"][family]})
        if json_file is not None:
            json_file.write_text(json.dumps(report, indent=1), encoding="utf-8")
    if len(report.get("families", ())) > 1:
        _show_families(report["families"])
    if any(each["error"] for done in report["rows"] for each in done["backends"].values()):
        raise kr.KernelryError("some results were wrong or failed; see above")


def _show_families(families: dict[str, dict[str, dict[str, Any]]]) -> None:
    typer.echo("\nSpeed relative to the peer: the geometric mean, and the worst.")
    for family, summaries in families.items():
        typer.echo(family if summaries else f"{family}: nothing was timed beside a peer")
        for name, each in summaries.items():
            typer.echo(
                f"  {name:<16}{each['mean']:.2f}x in {each['timed']} of {each['rows']} rows; "
                f"worst {each['worst']:.2f}x, {each['worst_row'].removeprefix(f'{family}: ')}"
            )


def _start(names: list[str] | None) -> dict[str, kr.Backend]:
    started = {}
    for name in names or [config.name for config in kr.backends()]:
        try:
            with kr.use_backend(name):
                found = kr.find_backend(name)
        except kr.BackendError as error:
            if names:
                raise
            typer.echo(f"left out: {error}")
        else:
            assert found is not None
            started[name] = found
    return started


def _run_row(row: Row, backends: list[str], without: list[str]) -> dict[str, Any]:
    typer.echo(f"\n{row.name}")
    peers, ours = {}, {}
    for name, contender in row.peers.items():
        if name not in without:
            peers[name] = measure(contender)
            typer.echo(_line(name, peers[name]))
    for name in backends:
        if row.backends is None or name in row.backends:
            with kr.use_backend(name), kr.fallback("error"):
                found = measure(row.ours)
            kr.memory(name)  # Hands the dropped buffers to the pool, so that they can be trimmed.
            if started := kr.find_backend(name):
                started.trim()
            ratios = {
                peer: theirs.seconds / found.seconds
                for peer, theirs in peers.items()
                if theirs.seconds and found.seconds
            }
            target = row.targets.get(name)
            ours[name] = dataclasses.asdict(found) | {"ratios": ratios, "target": target}
            shown = "".join(f"  {ratio:.2f}x {peer}" for peer, ratio in ratios.items())
            typer.echo(
                _line(name, found, shown + (f"  (target {target}x)" if target and ratios else ""))
            )
    row.release()
    measured = {name: dataclasses.asdict(each) for name, each in peers.items()}
    return {"name": row.name, "family": row.family, "peers": measured, "backends": ours}


def _line(name: str, found: Measurement, comparison: str = "") -> str:
    if found.seconds is None:
        reason = f"FAILED: {found.error}" if found.error else f"skipped: {found.skipped}"
        return f"  {name:<16}{reason}"
    duration = (
        f"{found.seconds * 1e3:.3f} ms"
        if found.seconds >= 1e-3
        else f"{found.seconds * 1e6:.1f} us"
    )
    notes = "".join(f"  {key}: {value:.4g}" for key, value in found.notes.items())
    return f"  {name:<16}{duration:>12}  +-{(found.spread or 0) / 2:<4.0%}{comparison}{notes}"
