"""What a recording keeps when folders vanish, calls are many, or writers are killed."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import SCALE, workload, write, xeforge
from xeforge._core.calls import Call, TensorSpec
from xeforge._execution.workload import channel
from xeforge._execution.workload.recorder import CallFilter

X = 'x = torch.ones(4096, device="cuda")\n'
GONE = {
    "after a launch from the working folder": """
    scale(x)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        scale(x)
    """,
    "with every launch": """
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        scale(x)
    """,
    "before the launch": """
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    scale(x)
    """,
}


@pytest.mark.parametrize("launches", GONE.values(), ids=GONE)
def test_a_folder_that_has_gone_does_not_cost_the_operation(tmp_path, launches):
    main = f"if __name__ == '__main__':\n    import contextlib, os, tempfile\n    {X}{launches}"
    write(tmp_path / "k.py", SCALE, main)
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "h100", "--stages", "port")
    assert done.status == 0 and "is gone" not in done.err
    assert not done.operation("scale")["declined"]


def test_past_the_cap_the_heavy_call_is_tuned_and_the_report_names_the_cap(tmp_path):
    calls = """
    for n in [*range(1, 211), *[1 << 20] * 3]:
        scale(torch.ones(n, device="cuda"))
    """
    write(tmp_path / "k.py", SCALE, calls)
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "h100", "--stages", "tune")
    assert done.operation("scale")["changed"]
    assert any("211 distinct calls, past the cap of 200" in note for note in done.report["notes"])


def _admitted(calls, cap=10):
    admission, found = CallFilter(cap), []
    for size, dtype in calls:
        key = f"{size} {dtype}".encode()
        call = Call({"x": TensorSpec((size,), (1,), 0, dtype, 0, 0, size)})
        if admission.wants(key, call):
            admission.add(key, call)
            found.append((size, dtype))
    return found


def test_past_the_cap_a_call_gets_in_by_its_size_its_count_or_its_kind():
    first = [(size, "float32") for size in range(1000, 1010)]
    later = [(5, "float32"), (9000, "float32"), (3, "float16"), *[(50, "float32")] * 100]
    assert _admitted(first + later)[10:] == [(9000, "float32"), (3, "float16"), (50, "float32")]


def test_a_size_that_keeps_growing_brings_in_few_calls():
    found = _admitted((size, "float32") for size in range(1, 20_000))
    assert len(found) < 150 and found[-1][0] >= 10_000


def test_long_records_of_many_writers_arrive_whole(tmp_path):
    killed = """
import os, sys
from xeforge._execution.workload import channel
channel.send(sys.argv[1], "whole")
write = os.write
os.write = lambda *given: (write(*given), os._exit(0))
channel.send(sys.argv[1], "cut short" * 9000)
"""
    records = [bytes([number]) * 300_000 for number in range(8)]
    with channel.receiving(str(tmp_path)) as found, ThreadPoolExecutor(8) as threads:
        subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
        list(threads.map(lambda record: channel.send(str(tmp_path), record), records))
    assert set(found) == {"whole", *records} and len(found) == 9


def test_a_replay_gets_the_environment_that_the_workload_made(tmp_path):
    path = write(tmp_path / "k.py", SCALE, 'import os\nos.environ["MINE"] = "set"\n', X, "scale(x)")
    process = workload(path).record().process
    assert process.environ["MINE"] == "set" and process.cwd == os.getcwd()
