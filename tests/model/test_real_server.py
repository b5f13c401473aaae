"""A real server with a real model, which is far too small to write Triton."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripted import KERNEL, SOURCE
from support import write, xeforge
from xeforge._core.errors import PromptTooLong

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def address(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache(MODEL, "model.safetensors"), str):
        pytest.skip(f"{MODEL} is not downloaded: scripts/test does that where it can")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    with (log := tmp_path / "server.log").open("w") as output:
        env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, process_group=0)
    try:
        deadline = time.monotonic() + 300
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        assert server.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def check_both_apis(connect, address):
    """With and without streams. It shares a test, since the server is slow to start."""
    server = SimpleNamespace(
        env={"OPENAI_BASE_URL": address, "OPENAI_API_KEY": "", "NO_PROXY": "127.0.0.1"}
    )
    turns = ("Say hello.", "Hello.", "Now tell a long story about a dragon, in ten chapters.")
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    counts = set()
    for api, stream in itertools.product(("chat", "responses"), (True, False)):
        client = connect(server, MODEL, api=api, stream=stream)
        before = replace(client.usage)
        reply = client.ask(f"{api} {stream}", messages, 0, 16)
        assert reply.text.strip() and reply.is_cut_off and not client.usage.warnings
        assert client._endpoint._dialect.left_out == (set() if stream else {"stream"})
        assert client.usage.reply_tokens - before.reply_tokens == 16
        counts.add(client.usage.prompt_tokens - before.prompt_tokens)
        with pytest.raises(PromptTooLong):
            client.ask("too long", [{"role": "user", "content": KERNEL * 100}], 0, 16)
    assert len(counts) == 1


@pytest.mark.long
@pytest.mark.slow
def test_whatever_it_answers_the_run_ends_well_and_the_output_is_right(tmp_path, address, connect):
    check_both_apis(connect, address)
    write(tmp_path / "k.py", SOURCE)
    env = {"OPENAI_BASE_URL": address, "OPENAI_API_KEY": "", "NO_PROXY": "127.0.0.1"}
    env |= {"XEFORGE_REPLY_TOKENS": "96", "XEFORGE_PROMPT_TOKENS": "1200", "XEFORGE_REPAIRS": "1"}
    options = ["--target", "h100", "--device", "interpreter", "--candidates", 1, "-o", "out.py"]
    done = xeforge(
        *(tmp_path, "optimize", "k.py", *options, "--stages", "algorithmic,discovery"),
        *("--model", MODEL, "--rounds", 1),
        env=env | {"XEFORGE_HOME": str(tmp_path / "home")},
    )
    usage = done.report["model"]
    assert done.status == 0 and usage["requests"] and usage["reply_tokens"] and not usage["stopped"]
    assert not usage["warnings"]
    assert any(step["proposer"] == "model" for step in done.operation("spread")["steps"])
    assert xeforge(tmp_path, "verify", "k.py", "out.py", "--device", "interpreter").status == 0
