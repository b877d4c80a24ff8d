"""`kernelry bench` checks results before it times them. Nothing here asserts a speed."""

import json
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest

import kernelry as kr
from kernelry_conformance.bench import NotComparable, Suite, Trial, check_close, host, matrix_cores
from kernelry_conformance.bench.rows import add_rows
from kernelry_conformance.bench.sweep import add_sweep, summarise
from kernelry_conformance.bench.timing import measure


def slightly_off(result):
    return (*result[:-1], result[-1] * 1.01) if isinstance(result, tuple) else result * 1.01


def test_a_wrong_result_is_reported_and_never_timed():
    runs = []

    def contender():
        return Trial(
            lambda: runs.append(1) or [1.0, 2.0], lambda got: check_close(got, [1, 3], 1e-3)
        )

    found = measure(contender)
    assert (found.seconds, len(runs)) == (None, 1)
    assert "off by" in found.error


@pytest.mark.parametrize("result", [[np.nan, 1.0], [[1.0, 1.0]], [1.0, 1.1]])
def test_a_nan_another_shape_or_another_value_is_wrong(result):
    with pytest.raises(kr.KernelryError):
        check_close(result, [1.0, 1.0], 1e-3)


def test_a_contender_that_cannot_take_part_is_skipped_with_its_reason():
    def contender():
        raise NotComparable("no float16")

    assert (measure(contender).skipped, measure(contender).error) == ("no float16", None)


@pytest.mark.parametrize("error", [kr.OutOfMemoryError, kr.LimitError])
def test_work_that_is_too_large_for_the_device_is_skipped_and_not_failed(error):
    def run():
        raise error("no room for 8 GB")

    found = measure(lambda: Trial(run, lambda _: None))
    assert (found.seconds, found.error) == (None, None)
    assert found.skipped == "it does not fit the device: no room for 8 GB"


@pytest.mark.parametrize("add", [add_rows, matrix_cores.add_rows, host.add_rows])
def test_each_standard_row_checks_its_result_against_its_reference(add):
    suite = Suite(small=True)
    add(suite)
    assert len(suite.rows) > 3
    with kr.use_backend("cpu"):
        for row in suite.rows:
            trial = row.ours()
            result = trial.run()
            trial.check(result)
            with pytest.raises(kr.KernelryError, match="off by"):
                trial.check(slightly_off(result))


def test_the_command_writes_the_device_and_each_measurement(tmp_path):
    options = ["--backend=cpu", "--row=eager call", "--without=pytorch", "--without=tinygrad"]
    command = [sys.executable, "-m", "kernelry", "bench", *options, "--json", tmp_path / "out.json"]
    subprocess.run(command, check=True, capture_output=True)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["version"], list(report["devices"])) == (1, ["cpu"])
    (row,) = report["rows"]
    assert row["backends"]["cpu"]["seconds"] > 0


@pytest.mark.long
def test_the_hosts_rows_have_their_peers_on_the_same_threads_and_are_summed_up(tmp_path):
    pytest.importorskip("torch")
    options = ["--host", "--small", "--backend=cpu", "--row=GELU", "--row=depthwise"]
    command = [sys.executable, "-m", "kernelry", "bench", *options, "--json", tmp_path / "out.json"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["threads"], report["families"]["host kernels"]["cpu"]["timed"]) == (1, 2)


def test_timing_waits_for_a_thread_that_spins():
    def spin(until):
        while time.perf_counter() < until:
            pass

    spinner, seen = threading.Thread(target=spin, args=[time.perf_counter() + 0.2]), []
    with mock.patch("time.process_time", lambda: time.perf_counter() * spinner.is_alive()):
        spinner.start()
        measure(lambda: Trial(spinner.is_alive, seen.append, once=True))
    assert seen == [False]


def swept(count, seed=0, small=True):
    suite = Suite(small, sweep=count, seed=seed)
    add_sweep(suite)
    return suite.rows


def test_a_seed_fixes_the_sweeps_shapes_and_a_longer_sweep_has_a_shorter_ones():
    short, long, other = (
        {row.name for row in swept(*each, False)} for each in [(2, 0), (5, 0), (2, 1)]
    )
    assert short < long
    assert not short & other


@pytest.mark.parametrize("contender", ["ours", "pytorch"])
def test_each_family_agrees_with_its_reference(contender):
    if contender == "pytorch":
        pytest.importorskip("torch")
    with kr.use_backend("cpu"):
        for row in swept(2):
            trial = row.peers.get(contender, row.ours)()
            result = trial.run()
            trial.check(result)
            with pytest.raises(kr.KernelryError, match="off by"):
                trial.check(slightly_off(result))


def test_a_family_comes_to_its_geometric_mean_and_its_worst_row():
    rows = [
        {"name": name, "peers": {"peer": {}}, "backends": {"gpu": {"ratios": ratios}}}
        for name, ratios in {"fast": {"peer": 8.0}, "slow": {"peer": 0.5}, "failed": {}}.items()
    ]
    summary = {"mean": pytest.approx(2), "worst": 0.5, "worst_row": "slow", "timed": 2, "rows": 3}
    assert summarise(rows) == {"gpu": summary}


def test_a_trial_that_runs_once_is_checked_and_timed_by_that_run():
    runs = []
    found = measure(lambda: Trial(lambda: runs.append(1), runs.append, once=True))
    assert runs == [1, None]
    assert found.seconds == found.first_seconds > 0
