"""Fixtures for the core's tests, which need only the cpu backend."""

import contextlib

import pytest

import kernelry as kr


@pytest.fixture
def cpu():
    """Runs the test on cpu, whatever the machine's default is."""
    with kr.use_backend("cpu"):
        yield


@pytest.fixture
def fresh(monkeypatch):
    """Leaves the process's defaults to the test, and forgets all that it registers and selects."""
    monkeypatch.delenv("KERNELRY_BACKEND", raising=False)
    monkeypatch.delenv("KERNELRY_FALLBACK", raising=False)
    yield
    monkeypatch.undo()
    kr.reset()


@pytest.fixture
def registered():
    """Takes what a `register_*` call returned, and removes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda registration: stack.callback(registration.remove)
