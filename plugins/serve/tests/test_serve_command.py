"""The command: what it refuses at the start, and how it ends."""

import http.client
import signal
import socket
import subprocess
import sys

import pytest

import kernelry as kr
from kernelry.cli import make_app

LONG = {"model": "tiny", "prompt": "the cat", "temperature": 0, "max_tokens": 36}


def serve(*words):
    make_app()(["serve", *map(str, words)], standalone_mode=False)


def test_a_port_in_use_is_named_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(kr.InvalidArgumentError, match=f"port {port} of 127.0.0.1 is in use"):
            serve(tmp_path / "missing", "--port", port)


@pytest.mark.parametrize("key", ["", " ", "clé"])
def test_a_key_that_no_client_could_send_is_refused(key, tmp_path):
    with pytest.raises(kr.InvalidArgumentError, match="the API key must be"):
        serve(tmp_path / "missing", "--port", 0, "--api-key", key)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signals for one process")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_a_reply_finish_and_ends_the_server_without_a_word(command, number):
    openai = pytest.importorskip("openai")
    by_option = number == signal.SIGINT
    process, client = command("--api-key", "sesame") if by_option else command(key="sesame\n")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    stream = client.with_options(api_key="sesame").completions.create(**LONG, stream=True)
    process.send_signal(number)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert (process.stdout.read(), process.wait()) == ("", 0)


def test_requests_that_outlast_the_server_are_told_so(serving):
    openai = pytest.importorskip("openai")
    with serving() as client:
        client.engine.going.clear()
        stream = client.completions.create(**LONG, stream=True)
        unfinished = http.client.HTTPConnection(*client.listener.getsockname(), timeout=60)
        unfinished.request("POST", "/v1/completions", b"{", {"Content-Length": 100})
        client.models.list()
        for _ in range(2):
            client.server.handle_exit(signal.SIGINT, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        with pytest.raises(ConnectionError):
            unfinished.getresponse()


def test_other_commands_import_none_of_the_servers_libraries():
    program = (
        "import sys, kernelry.cli; kernelry.cli.make_app();"
        "names = 'kernelry_serve.', 'starlette', 'uvicorn';"
        "print(*[x for x in sys.modules if x.startswith(names)])"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert sorted(imported) == ["kernelry_serve.command", "kernelry_serve.plugin"]
