"""`kernelry conform`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from kernelry_conformance.report_files import require_writable


def conform(
    backends: Annotated[
        list[str], typer.Argument(metavar="BACKEND...", help="The backends to test.")
    ],
    kernel: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Test only this kernel or check. May be repeated."),
    ] = None,
    cases: Annotated[
        Path | None,
        typer.Option(help="Run the cases in this .jsonl file or folder in place of the kit's."),
    ] = None,
    case: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run only this case, as a failure names it.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="A few cases a kernel, with first gradients.")
    ] = False,
    jit: Annotated[
        bool, typer.Option("--jit", help="Run the cases under kr.jit, specialised and fused.")
    ] = False,
    fuzz: Annotated[
        int, typer.Option(metavar="N", help="Check N random calls of each kernel against cpu.")
    ] = 0,
    seed: Annotated[int, typer.Option(help="Seeds the inputs.")] = 0,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of the backend. May be repeated."),
    ] = None,
    known_failure: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A kernel that must fail. May be repeated."),
    ] = None,
    fallback: Annotated[
        bool | None,
        typer.Option(
            help="Whether a kernel may be missing or left to the host. "
            "By default it may, unless KERNELRY_FALLBACK=error.",
            show_default=False,
        ),
    ] = None,
    isolate: Annotated[bool, typer.Option(help="Run the backend in a worker process.")] = True,
    jobs: Annotated[
        int, typer.Option(metavar="N", help="Test N kernels at once, each in a worker.")
    ] = 1,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time after which a case counts as hung.")
    ] = 60.0,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.")
    ] = None,
    html_file: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write the report as a page.")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only the cases in this dtype. May be repeated."),
    ] = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Give every case to built-in candidates too.")
    ] = False,
) -> None:
    """Check backends against independent references. Exits with 1 on any failure."""
    # Every `kernelry` command imports this module, so the kit itself is imported late.
    from kernelry_conformance.agenda import Agenda
    from kernelry_conformance.page import render_page
    from kernelry_conformance.progress import run_with_progress
    from kernelry_conformance.runner import empty_report, require_registered
    from kernelry_conformance.settings import Settings, parse_options
    from kernelry_conformance.summary import summarise

    settings = Settings(
        kernels=kernel or (),
        cases=cases,
        case=case,
        quick=quick,
        jit=jit,
        fuzz=fuzz,
        seed=seed,
        options=parse_options(option or []),
        known_failures=known_failure or (),
        fallback=os.environ.get("KERNELRY_FALLBACK") != "error" if fallback is None else fallback,
        isolate=isolate,
        jobs=jobs,
        timeout=timeout,
        dtypes=dtype or (),
        exhaustive=exhaustive,
    )
    require_registered(backends)
    require_writable(*filter(None, (json_file, html_file)))
    agenda = Agenda(settings)
    report = empty_report(agenda, backends)
    run_with_progress(agenda, report)
    typer.echo(summarise(report))
    if json_file:
        json_file.write_text(json.dumps(report.as_json(), indent=1) + "\n", encoding="utf-8")
    if html_file:
        html_file.write_text(render_page(report), encoding="utf-8", errors="backslashreplace")
    if not report.passed:
        raise typer.Exit(1)
