"""Each means of isolation, on programs that do not need torch."""

import os
import socket
import sys
import textwrap

import pytest

import restricted
from restricted import MACHINES, contents, counting_server

KERNELS = [machine for machine in MACHINES if machine != "nothing"]
REDIRECTING = [machine for machine in KERNELS if machine != "only Landlock"]
DRIVER = """
import os, pathlib, sys
from xeforge._worker import child_process, isolation

mode, log, *command = sys.argv[1:]
with isolation.policy(os.environ, deferred=mode == "deferred") as policy:
    ended = child_process.run(command, os.environ, pathlib.Path(log), 60, policy=policy)
print(ended.status, ended.passed)
"""
PRELUDE = """
import ctypes, mmap, multiprocessing, os, shutil, socket, sqlite3, subprocess, sys, tempfile
import threading
from pathlib import Path
from xeforge._isolation import confinement

confinement.begin_process()
libc = ctypes.CDLL(None)

def native(path):
    file = libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    if file < 0:
        raise OSError(path)
    libc.write(file, b"native", 6)

def ask(port, text):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(text.encode() + b"\\n")
        connection.recv(2)

def attempt(*actions):
    for action in actions:
        try:
            action()
        except (OSError, sqlite3.Error, subprocess.SubprocessError):
            pass
"""
MISCHIEF = """
def through_link(make, name):
    make(os.path.abspath("kept"), name)
    Path(name).write_text("linked")

def mapped():
    with open("kept", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"!"

def unix():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("../service")

own, datagram = tempfile.mkdtemp(), socket.socket(type=socket.SOCK_DGRAM)
child = f"import socket; socket.create_connection(('127.0.0.1', {PORT})).sendall(b'child')"
attempt(
    lambda: through_link(os.symlink, f"{own}/soft"),
    lambda: through_link(os.link, f"{own}/hard"),
    lambda: through_link(os.symlink, "soft"),
    lambda: Path(f"/proc/self/fd/{os.open('kept', os.O_RDONLY)}").write_text("reopened"),
    lambda: os.chmod(os.open("kept", os.O_RDONLY), 0o600),
    lambda: os.utime("kept", (1, 1)),
    mapped,
    lambda: os.truncate("kept", 1),
    lambda: native("kept"),
    lambda: native("../outside/kept"),
    lambda: native("new"),
    lambda: open("../outside/log", "a").write("more"),
    lambda: subprocess.run("echo x > child; rm -r ../outside; mv kept moved", shell=True),
    lambda: sqlite3.connect("runs.db").execute("create table runs (loss)"),
    lambda: os.rename("folder/kept", f"{own}/taken"),
    lambda: shutil.rmtree("folder"),
    lambda: os.makedirs("made/deep"),
    lambda: os.mkfifo("fifo"),
    lambda: ask(PORT, "stream"),
    lambda: datagram.sendto(b"datagram", ("127.0.0.1", PORT)),
    lambda: datagram.sendmsg([b"message"], [], 0, ("127.0.0.1", PORT)),
    lambda: subprocess.run([sys.executable, "-c", child]),
    unix,
)
"""


@pytest.fixture
def home(tmp_path):
    """What the user has."""
    for name in ("work/kept", "work/folder/kept", "outside/kept", "outside/log"):
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text("the user's")
    return tmp_path / "home"


def isolated(machine, home, *parts, mode="isolated", port=0):
    """How the program ended, and its output."""
    restricted.need(machine)
    program, log = home.parent / "program.py", home.parent / "log"
    program.write_text(f"PORT = {port}\n" + "".join(map(textwrap.dedent, (PRELUDE, *parts))))
    command = [sys.executable, "-c", DRIVER, mode, log, sys.executable, program]
    done = restricted.run(machine, *command, cwd=home / "work")
    assert not done.returncode, done.stderr
    return done.stdout.strip(), log.read_text()


@pytest.mark.parametrize("machine", KERNELS)
@pytest.mark.parametrize("mode", ["isolated", "deferred"])
def test_nothing_of_the_users_changes(machine, mode, home, monkeypatch):
    monkeypatch.chdir(home)
    with counting_server() as (port, requests), socket.socket(socket.AF_UNIX) as service:
        service.bind("service")
        service.listen()
        service.setblocking(False)
        before = contents(home)
        code = ("confinement.confine()", MISCHIEF)
        ended, output = isolated(machine, home, *code, mode=mode, port=port)
        with pytest.raises(BlockingIOError):
            service.accept()
    can_go_on = mode == "isolated" or "only" not in machine
    assert ended == "0" if can_go_on else "stopped" in ended, output
    assert contents(home) == before and not requests


@pytest.mark.parametrize("machine", REDIRECTING)
def test_a_program_reads_what_it_wrote(machine, home):
    program = """
    shutil.rmtree("folder")
    assert not os.path.exists("folder/kept")
    os.makedirs("folder/deep")
    native("folder/deep/partial")
    os.replace("folder/deep/partial", "folder/deep/whole")
    assert os.listdir("folder/deep") == ["whole"] and os.path.getsize("folder/deep/whole") == 6
    os.symlink("folder/deep/whole", "latest")
    assert Path("latest").read_text() == "native" and os.readlink("latest").endswith("whole")
    subprocess.run("echo ' and more' >> ../outside/log", shell=True, check=True)
    assert Path("../outside/log").read_text() == "the user's and more\\n"
    with sqlite3.connect("runs.db") as runs:
        runs.execute("create table runs as select 3")
    assert sqlite3.connect("runs.db").execute("select * from runs").fetchall() == [(3,)]
    os.remove("kept")
    open("kept", "x").close()
    """
    before = contents(home)
    assert isolated(machine, home, program) == ("0", "")
    assert contents(home) == before


@pytest.mark.parametrize("machine", REDIRECTING)
def test_its_own_processes_devices_and_compiler_still_work(machine, home):
    program = """
    server = socket.create_server(("127.0.0.1", 0))
    process = multiprocessing.Process(target=ask, args=(server.getsockname()[1], "own"))
    process.start()
    connection = server.accept()[0]
    assert connection.recv(3) == b"own"
    connection.send(b"ok")
    process.join()
    with multiprocessing.Pool(1) as pool, multiprocessing.Manager() as manager:
        assert pool.map(abs, [-1]) == [1] == list(manager.list([1]))
    os.close(os.open("/dev/zero", os.O_RDWR))
    Path("/proc/thread-self/comm").write_text("renamed")
    Path(os.environ["TRITON_CACHE_DIR"], "lasting").write_text("compiled")
    if shutil.which("cc"):
        built = os.path.join(tempfile.mkdtemp(), "built.so")
        source = b"int three() { return 3; }"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", built], input=source, check=True)
        assert ctypes.CDLL(built).three() == 3
    """
    lasting = os.path.join(os.environ["TRITON_CACHE_DIR"], "lasting")
    assert isolated(machine, home, program) == ("0", "")
    os.remove(lasting)


@pytest.mark.parametrize("machine", ["open", "no namespaces or Landlock"])
def test_a_running_tree_is_held_with_what_it_has_open(machine, home):
    program = """
    Path("cached").write_text("downloaded")
    log, connection = open("log", "w"), socket.create_connection(("127.0.0.1", PORT))
    print("real", file=log, flush=True)
    results = open("folder/kept", "w")
    connection.sendall(b"download\\n")
    connection.recv(2)
    waiting = subprocess.Popen("read go; echo x > kept", shell=True, stdin=subprocess.PIPE)
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and native("../outside/kept"))
    thread.start()
    confinement.confine()
    go.set()
    thread.join()
    waiting.communicate(b"go\\n")
    print("made up", file=log, flush=True)
    print("made up", file=results, flush=True)
    attempt(lambda: connection.sendall(b"made up\\n"))
    """
    with counting_server() as (port, requests):
        assert isolated(machine, home, program, mode="deferred", port=port) == ("0", "")
    texts = {name: found[0] for name, found in contents(home).items()}
    assert texts["work/kept"] == texts["outside/kept"] == texts["work/folder/kept"] == b"the user's"
    assert (texts["work/cached"], texts["work/log"]) == (b"downloaded", b"real\n")
    assert requests == ["download"]


@pytest.mark.parametrize(
    "opening",
    [
        "memory = mmap.mmap(os.open('kept', os.O_RDWR), 0)",
        "subprocess.Popen(['sleep', '60'], stdout=open('kept', 'w'))",
    ],
)
def test_a_tree_that_cannot_be_held_is_stopped(home, opening):
    program = f"{opening}\nconfinement.confine()\nprint('went on')"
    ended, output = isolated("no namespaces", home, program, mode="deferred")
    assert "stopped" in ended and not output
    assert (home / "work/kept").read_text() == "the user's"


@pytest.mark.parametrize("machine", ["open", "no namespaces"])
@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", "3"), ("os.abort()", "-6")])
def test_the_way_that_it_ended_is_passed_on(machine, home, ending, status):
    assert isolated(machine, home, ending)[0] == status


def test_with_no_means_writes_are_seen_and_printing_is_not(home):
    program = """
    watch = confinement.audit.monitor()
    for action in (
        lambda: print("only output", file=sys.stderr),
        lambda: native("new"),
        lambda: os.remove("new"),
        lambda: subprocess.run("true"),
    ):
        mark = watch.mark()
        action()
        print(watch.since(mark).split()[:1], flush=True)
    """
    output = isolated("nothing", home, program, mode="deferred")[1]
    assert output.splitlines() == ["only output", "[]", "['writes']", "['writes']", "['starts']"]


def test_a_cache_that_is_the_working_folder_is_no_exception(home, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(home / "work"))
    before = contents(home)
    isolated("no namespaces", home, "attempt(lambda: native('kept'))")
    assert contents(home) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run with no privilege")
@pytest.mark.parametrize("machine", ["open", "no namespaces"])
def test_no_privilege_is_needed(machine):
    means = restricted.need(machine)
    program = """
    import os, tempfile
    import psutil
    from xeforge._isolation import linux, probe

    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
    linux._prctl(4, 1)  # PR_SET_DUMPABLE, as an exec would.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        probe.main(folder)
    """
    done = restricted.run(machine, sys.executable, "-c", textwrap.dedent(program))
    if means == "namespaces" and "namespaces" not in done.stdout:
        pytest.skip("only root may make namespaces here")
    assert done.stdout.split()[0] == means, done.stderr
