"""The official MCP client drives `xeforge mcp`, which runs as a user's agent would start it."""

import contextlib
import os
import sys

import anyio
import psutil
import pytest
from mcp import Client, MCPError, StdioServerParameters

from scripted import KERNEL, SOURCE, SQUARED
from support import SCALE, command_line, write
from xeforge._cli import mcp

ARGS = ["--target", "h100", "--device", "interpreter", "--stages", "discovery"]


def client_in(folder):
    (folder / "tmp").mkdir()
    env = os.environ | {"XEFORGE_HOME": str(folder / ".xeforge"), "TMPDIR": str(folder / "tmp")}
    words = ["-m", "xeforge", "mcp", *ARGS]
    return Client(StdioServerParameters(command=sys.executable, args=words, env=env, cwd=folder))


def server_processes():
    """The server, and all that it has started."""
    (server,) = (p for p in psutil.Process().children() if p.cmdline()[3:4] == ["mcp"])
    return [server, *server.children(recursive=True)]


def assert_cleaned_up(folder, processes):
    assert psutil.wait_procs(processes, timeout=30)[1] == []
    assert list((folder / "tmp").glob("xeforge-*")) == []


@pytest.mark.slow
def test_the_client_drives_a_whole_run(tmp_path):
    original = write(tmp_path / "k.py", SOURCE, 'print("noise from the workload")').read_text()
    steps = []

    async def note(progress, total, message):
        steps.append(message)

    async def run():
        async with client_in(tmp_path) as client:

            async def call(tool, **given):
                steps.clear()
                result = await client.call_tool(tool, given, progress_callback=note)
                assert not result.is_error, result.content
                return result.content[0].text, result.structured_content

            names = {tool.name for tool in (await client.list_tools()).tools}
            assert names == {"explain", "evidence", "try", "tree", "write_best", "patterns"}
            assert "rsqrt" in (await call("patterns"))[0]
            assert "before:" in (await call("patterns", name="rsqrt"))[0]
            missing = await client.call_tool("explain", {"file": "absent.py"})
            assert missing.is_error and "cannot read absent.py" in missing.content[0].text

            _, explained = await call("explain", file="k.py")
            assert explained["operations"][0]["name"] == "spread"
            assert "tl.log(distance)" in (await call("evidence", file="k.py"))[0]
            assert any(step.startswith("recording") for step in steps)

            text, wrong = await call("try", file="k.py", code=SQUARED.replace("16)", "15)"))
            assert wrong["outcome"] == "wrong" and wrong["operations"][0]["feedback"] in text
            assert not any("recording" in step or "as it is" in step for step in steps)
            _, better = await call("try", file="k.py", code=SQUARED, note="No logarithm.")
            assert better["outcome"] == "better"

            _, tree = await call("tree", file="k.py")
            assert tree["operations"][0]["best"] == "v2"
            assert (tmp_path / "k.py").read_text() == original
            text, report = await call("write_best", file="k.py", output="out.py")
            assert "wrote out.py" in text and report["operations"][0]["speedup"] > 1.05
            return server_processes()

    assert_cleaned_up(tmp_path, anyio.run(run))
    assert (tmp_path / "out.py").read_text() == original.replace(KERNEL, SQUARED)


def test_a_call_ends_when_it_is_cancelled_and_when_the_client_goes(tmp_path):
    write(tmp_path / "k.py", SCALE)
    (tmp_path / "waits.py").write_text("import time\ntime.sleep(600)\n")
    given = {"file": "k.py", "workload": ["python", "waits.py"]}

    async def workload():
        """The process itself, and not the subreaper above it."""
        while True:
            for process in server_processes():
                with contextlib.suppress(psutil.Error):
                    if process.cmdline()[-1:] == ["waits.py"] and "-S" not in process.cmdline():
                        return process
            await anyio.sleep(0.1)

    async def abandoned(client):
        with contextlib.suppress(MCPError):
            await client.call_tool("tree", given)

    async def run():
        async with anyio.create_task_group() as outer, client_in(tmp_path) as client:
            async with anyio.create_task_group() as inner:
                inner.start_soon(abandoned, client)
                first = await workload()
                inner.cancel_scope.cancel()
            assert not (await client.call_tool("patterns")).is_error
            assert not psutil.wait_procs([first], timeout=30)[1]  # It may be yet to be reaped.
            outer.start_soon(abandoned, client)
            await workload()
            return server_processes()

    assert_cleaned_up(tmp_path, anyio.run(run))


def test_without_the_package_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp, "find_spec", lambda name: None)
    done = command_line(tmp_path, "mcp")
    assert (done.status, done.out) == (2, "") and "`mcp` extra" in done.err
