"""`kernelry report` writes one page that can be sent to strangers, whatever the drivers do."""

import os
import re
import socket
import subprocess
import sys
from html import unescape

import pytest
from typer.testing import CliRunner

import kernelry as kr
from kernelry.cli import make_app
from kernelry_conformance.agenda import Agenda
from kernelry_conformance.hardware import survey
from kernelry_conformance.results import Failure, KernelResult
from kernelry_conformance.settings import Settings

PLUGIN = """
import os
import kernelry as kr
from kernelry_conformance.bench import Trial
from kernelry_cpu import CpuBackend

KERNELRY_API = 1

class Fragile(CpuBackend):
    def __init__(self):
        super().__init__()
        self.device_name = "<script>alert(1)</script> $rows"

@kr.kernel("Sqrt", "fragile")
def sqrt(call, x):
    os.write(2, f"{__file__} of {os.environ['LOGNAME']} broke".encode())
    os.abort()

@kr.hookimpl
def kernelry_register(registry):
    registry.register_backend("fragile", Fragile, inherits=("cpu",))

@kr.hookimpl
def kernelry_benchmarks(suite):
    def fine():
        return Trial(lambda: None, lambda _: None, once=True)
    suite.add("ours: <i>fine</i>", fine, {"absent": lambda: __import__("absent_peer")})
    suite.add("ours: wrong", lambda: open("/home/somebody/secrets/x.bin"))
    suite.add("ours: fatal", os.abort)
"""


@pytest.mark.long
def test_a_backend_that_crashes_gives_a_page_without_names_paths_or_markup(tmp_path):
    folder = tmp_path / "ann's secrets"
    (folder / "fragile-1.dist-info").mkdir(parents=True)
    (folder / "fragile.py").write_text(PLUGIN)
    (folder / "fragile-1.dist-info/METADATA").write_text("Name: fragile\nVersion: 1\n")
    (folder / "fragile-1.dist-info/entry_points.txt").write_text("[kernelry]\nfragile = fragile\n")
    others = {each.name for each in kr.plugins()} - {"cpu", "standard", "conformance", "bench"}
    settings = {"PYTHONPATH": str(folder), "LOGNAME": "annlee", "KERNELRY_BACKEND": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", "kernelry", "report", "--kernel=Sqrt", "--kernel=Neg", "--row=ours"],
        cwd=folder,
        env=os.environ | settings | {"KERNELRY_DISABLE_PLUGINS": ",".join(others - {"portable"})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Hardware report" in done.stdout, done.stdout + done.stderr
    page = (folder / "kernelry-report.html").read_text("utf-8")
    assert "<script>alert" not in page and "<i>" not in page
    assert re.findall(r"(?:src|href)=\"(?!data:)|url\(|@import", page) == []
    text = unescape(page)
    for private in ("secrets", "somebody", "annlee", sys.prefix, f" {socket.gethostname()} "):
        assert private not in text
    assert "hardware report: failed" in text and "<script>alert(1)</script> $rows" in text
    assert "failed: Sqrt" in text and ".../fragile.py of USER broke" in text
    assert "ours: <i>fine</i>" in text and "absent_peer is not installed" in text
    assert "'.../x.bin'" in text and "it ended early" in text and "Fatal Python error" in text


def test_a_benchmark_that_falls_silent_is_ended(tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert survey._run_until_silent(command, tmp_path / "log.txt", 0.1) is None


def test_a_backend_that_keeps_hanging_is_given_up_and_not_timed(monkeypatch):
    def hang(agenda, report, watch):
        for name in agenda.names:
            watch(KernelResult(name, failures=[Failure("a", "", "it hung: no answer", "")]))

    found = {"cpu": {"device": "a chip", "emulated": False}, "gone": {"error": "no driver"}}
    monkeypatch.setattr(survey, "run_with_progress", hang)
    monkeypatch.setattr(survey.Survey, "_ask_doctor", lambda self: found)
    agenda = Agenda(Settings(kernels=["Abs", "Neg", "Sqrt", "Tan"], quick=True))
    run = survey.Survey(agenda, ["cpu", "gone"], [])
    assert list(run.steps()) == ["Looking for devices", "Testing cpu on a chip"]
    assert run.kit.backends["cpu"].problem == "given up after Abs, Neg, Sqrt hung"
    assert run.kit.backends["gone"].problem == "no driver" and not run.passed


@pytest.mark.long
@pytest.mark.parametrize(("names", "status"), [(["cpu", "webgl"], 0), (["webgl"], 1)])
def test_a_row_may_be_missing_on_one_backend_but_not_on_all(names, status, need_backend, tmp_path):
    options = ["--kernel=Neg", "--row=host kernels: layer norm", f"--out={tmp_path / 'page.html'}"]
    options += [f"--backend={need_backend(name)}" for name in names]
    done = CliRunner().invoke(make_app(), ["report", *options], catch_exceptions=False)
    assert done.exit_code == status, done.output
    assert "webgl: kit: passed; benchmark: no row matches" in done.output
    assert "\n  one small eager call\n" in done.output and "softmax" not in done.output


def test_a_file_that_is_no_report_is_not_replaced(tmp_path):
    (file := tmp_path / "index.html").write_text("mine")
    with pytest.raises(kr.InvalidArgumentError, match="not a report"):
        CliRunner().invoke(make_app(), ["report", "--out", str(file)], catch_exceptions=False)
    assert file.read_text() == "mine"
