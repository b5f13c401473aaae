"""Profilers' output in the layouts of ncu 2026.1 and unitrace's source, with made-up figures."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from scripted import SOURCE
from support import write, xeforge
from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._backends import GPUS
from xeforge._backends.nvidia import nsight
from xeforge._backends.profiler import TIME, Digest, number
from xeforge._core.errors import InputError
from xeforge._perf.profilers import counter_selection, summary

LOAD, SUM = 10, 14
NSIGHT = f"""\
==PROF== Connected to process 7
loss, 0.25
"ID","Process ID","Kernel Name","Block Size","gpu__time_duration.sum","dram__bytes_read.sum"
"","","","","ms","Mbyte"
"0","7","other(int, float *)","(1, 1, 1)","9","1"
"1","7","spread_kernel","(128, 1, 1)","1.25","1,067.5"
"File Path","/somewhere/else/k.py"
"Function Name","spread_kernel"
"Line No","Source","Address","Source","# Samples","stall_long_sb","stall_math","stall_selected",\
"stall_wait","stall_math (Not Issued)"
"{LOAD}","x = tl.load(x_ptr + at, mask=at < n, other=0.0)  # Zeros do no harm.","-","-","600",\
"540","0","0","60","0"
"","","0x7f00","LDG.E R2, [R2.64]","600","540","0","0","60","0"
"{SUM}","total += tl.exp(2.0 * tl.log(distance))","-","-","300","0","90","121","89","90"
"File Path","/site-packages/triton/language/standard.py"
"Function Name","spread_kernel"
"Line No","Source","Address","Source","stall_short_sb"
"{LOAD}","f("a","b")","-","-","100"
"""
DETAILS = """\
"ID","Process ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value","Rule"
"0","7","spread_kernel","GPU Speed Of Light Throughput","Duration","usecond","1.250,5",
"0","7","spread_kernel","SpeedOfLight","","","","SOLBottleneck"
"0","7","spread_kernel","Occupancy","Achieved Occupancy","%","47,9",
"""
STALLS = """
=== Device #0 Metrics ===

         Kernel, IP[Address], Active[Events], PipeStall[Events], SbidStall[Events],\x20
"spread_kernel",  0x00000010,              5,                 0,                75,\x20
"spread_kernel",  0x00000018,              0,                20,                 0,\x20
  "other<1, 2>",  0x00000010,              0,               999,                 0,\x20
"""
ASSEMBLY = f"""\
//.kernel spread_kernel
// File: /somewhere/k.py
// Line 9:  at = tl.program_id(0)
        mov (16|M0) r2.0<1>:ud 0x0:ud    // ALU pipe: int; $1
// Line {LOAD}:  x = tl.load
L0:
        add (16|M0) r3.0<1>:d r2.0<1;1,0>:d 1:w {{Compacted}}    // $2
// Line {SUM}
        math.log (16|M0) r4.0<1>:f r3.0<1;1,0>:f    // $3
"""
SAMPLED = """
=== Device #0 Metrics ===

Kernel, GlobalInstanceId, GpuTime[ns], XVE_STALL[%], GPU_MEMORY_BYTE_READ[bytes], ReportId,\x20
"spread_kernel[SIMD32 {16384; 1; 1} {128; 1; 1}]", 4, 50000, 20.000000, 1000, 1,\x20
"spread_kernel[SIMD32 {16384; 1; 1} {128; 1; 1}]", 4, 50000, 40.000000, 3000, 2,\x20

"""
QUERIED = """
== Kernel Metrics ==

Kernel, Device, SubDeviceId
"spread_kernel[SIMD32 {16384; 1; 1} {128; 1; 1}]", 0, 0
GpuTime[ns], XVE_STALL[%], GPU_MEMORY_BYTE_READ[bytes], ReportId
100000, 30, 4000, 1
"""


@pytest.fixture
def read(tmp_path):
    def found(*contents, source=SOURCE, names=("a.csv", "b.asm")):
        file = SourceFile.read(write(tmp_path / "k.py", source))
        paths = [tmp_path / name for name in names[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        kernels = summary.read(paths, file).kernels
        return {(f.id, f.line): f for f in summary.findings(kernels, index(file.text))}

    return found


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace('","-","-"', '\r","-","-"').encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: (text + '"15","tl.store(out_ptr').encode(),
    ],
)
def test_each_line_keeps_the_stalls_with_30_percent_of_its_samples(read, saved):
    found = read(saved(NSIGHT))
    assert found["stall", LOAD].figures == {"samples": 0.6, "long_sb": 0.9}
    assert found["stall", SUM].figures == {"samples": 0.3, "math": 0.3}
    assert "no known line: 100% short_sb" in found["stall", 7].message
    assert (
        found["profile", 7].message == "measured 1,250.0 us, 1,067,500,000 bytes read from memory"
    )
    assert [summary.stage_of(found["stall", n]) for n in (LOAD, SUM)] == ["memory", "algorithmic"]


def test_a_profile_of_an_earlier_version_is_never_put_at_a_wrong_line(read):
    found = read(NSIGHT, source="\n" + SOURCE.replace("2.0 *", "3.0 *"))
    assert {line for name, line in found if name == "stall"} == {LOAD + 1}


def test_the_details_page_is_read_in_any_locale(read):
    for separator in ";\t":
        assert read(DETAILS.replace('",', separator).replace('"', "")) == read(DETAILS)
    assert read(DETAILS)["profile", 7].message == "measured 1,250.5 us, occupancy 48%"
    cells = ["1,234", "0,125", "1.234.567", "1,234.5", "40 (12%)", "1e+03", "n/a", "-"]
    assert list(map(number, cells)) == [1234, 0.125, 1234567, 1234.5, 40, 1000, None, None]


def test_unitraces_stalls_get_their_lines_from_the_compilers_dump(read):
    assert read(STALLS)["stall", 7].figures == {"samples": 1.0, "sbid": 0.75}
    found = read(STALLS, ASSEMBLY)
    assert found["stall", LOAD].figures == {"samples": 0.8, "sbid": 0.938}
    assert found["stall", SUM].figures == {"samples": 0.2, "pipe": 1.0}
    assert list(read(STALLS, ASSEMBLY.replace("Compacted", ""))) == [("stall", 7)]


@pytest.mark.parametrize("text", [SAMPLED, QUERIED])
def test_unitraces_metrics_are_read_by_launch(read, text):
    message = read(text)["profile", 7].message
    assert message == "measured 100.0 us, stalled 30%, 4,000 bytes read from memory"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "no table"),
        (bytes(range(256)) * 99, "no table"),
        (gzip.compress(NSIGHT.encode())[:-40], "cannot read"),
        (NSIGHT.replace("spread_kernel", "gather"), "It has: other, gather"),
    ],
    ids=["empty", "binary", "truncated", "unrelated"],
)
def test_a_file_that_is_of_no_use_is_refused(read, content, said):
    with pytest.raises(InputError) as caught:
        read(content)
    assert said in f"{caught.value.message} {caught.value.hint}"


def test_memory_and_summary_do_not_grow_with_the_trace(tmp_path):
    body = "".join(f"    x{n} = tl.load(p + {n})\n" for n in range(300))
    source = SourceFile.read(write(tmp_path / "k.py", f"@triton.jit\ndef k(p):\n{body}"))
    lines = "".join(f'"{n}","","-","-","{2 + 50 * (n % 4 == 0)}","50"\n' for n in range(7, 307))
    head = '"File Path","k.py"\n"Function Name","k"\n"Line No","Source","Address","Source",'
    peaks = []
    for repeats in (2, 20):
        launches = "".join(f'"{n}","k","{n % 97}","{n % 89}"\n' for n in range(300 * repeats))
        (path := tmp_path / "trace.csv").write_text(
            f'{head}"stall_lg","stall_long_sb"\n{lines}' * repeats
            + f'"ID","Kernel Name","gpu__time_duration.sum","a__b.sum"\n{launches}'
        )
        index(source.text)
        tracemalloc.start()
        digest = summary.read([path], source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    found = summary.findings(digest.kernels, index(source.text))
    assert peaks[1] < 1.2 * peaks[0] and digest.kernels["k"].count == 6000
    assert 0 < len("\n".join(f"{f.line} {f.id} {f.message} {f.origin}" for f in found)) < 6000


@pytest.mark.parametrize("seed", range(5))
def test_the_pursuit_finds_five_planted_counters_among_hundreds(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(60, 200)) + 0.5 * random.normal(size=(60, 1))
    planted = dict(zip(random.choice(200, 5, replace=False), (5, -4, 4, 3, -3), strict=True))
    times = 100 + sum(w * values[:, n] for n, w in planted.items()) + random.normal(size=60) / 2
    trials = [
        {f"c{n}": value * 10.0 ** (n % 7) for n, value in enumerate(row)}
        | {f"c{n}_again": 2 * row[n] for n in planted}
        | {TIME: time, "sm__cycles_elapsed.max": time * 1400, "constant": 1}
        for row, time in zip(values, times, strict=True)
    ]
    found = {name: weight > 0 for name, weight in counter_selection.explain(trials)}
    assert found == {f"c{n}": weight > 0 for n, weight in planted.items()}
    assert counter_selection.explain(trials[:7]) == []


def test_explain_shows_a_profile_at_its_lines(tmp_path):
    write(tmp_path / "k.py", SOURCE)
    (tmp_path / "p.csv").write_text(NSIGHT)
    done = xeforge(tmp_path, "explain", "k.py", "--target", "h100", "--profile", "p.csv")
    assert f"k.py:{LOAD}  stall  60% of the kernel's samples" in done.out


def test_the_real_ncu_prints_its_own_sample_report_as_it_is_read_here(tmp_path):
    installed = Path(nsight.find_ncu() or pytest.skip("ncu is not installed")).resolve().parent
    report = next(installed.rglob("addConstDouble3.ncu-rep"), None) or pytest.skip("no samples")
    source = SourceFile.read(write(tmp_path / "k.py", SOURCE))
    GPUS["cuda"].profiler().read_report(report, digest := Digest({"addConstDouble3"}), source)
    kernel = digest.kernels["addConstDouble3"]
    samples = sum(each.total() for each in kernel.lines.values())
    assert samples == kernel.last["smsp__pcsamp_sample_count"] and 10 < kernel.last[TIME] < 1000
