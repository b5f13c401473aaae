"""Where the time of one call goes: each kernel, torch's ops, and the memory between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from xeforge._autotune.tunables import IS_NO_TILE
from xeforge._core import digits
from xeforge._core.calls import Call, Config, Operation, is_power_of_two
from xeforge._core.evidence import TorchWork
from xeforge._core.footprint import Intermediate
from xeforge._core.target import Target
from xeforge._driver.session import Context
from xeforge._driver.tree.quoting import Quoter
from xeforge._perf import cost, launcher_cost
from xeforge._perf.constants import constants_for
from xeforge._perf.findings import diagnose
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._perf.roofline import of_profiles

Pinned = Mapping[str, Mapping[str, str]]
"""By kernel, the settings that a search had to leave, and why."""
_TIMINGS = 5
_MOST_LINES = 8
_SMALLEST_TILE = 8
_NOTABLE_BYTES = 1 << 16
_NOTABLE_SPILL = 32
_SATURATED = 0.7
_NOTABLE_SHARE = 0.25
_NEAR_A_LAUNCH = 1.5


@dataclass(frozen=True)
class KernelTime:
    """A kernel's like launches in one call, with the config that an autotuner would choose."""

    kernel: str
    launches: int
    time_us: float | None
    """For all of them. None if it does not fit the target."""
    config: Config
    programs: int | None
    registers: int | None
    spill_bytes: int | None
    shared_bytes: int | None
    """Those three are None with no compiler."""
    bound: str
    """The ceiling that it comes nearest to: `memory`, `matrix` or `vector`."""
    share: float | None
    """Of that ceiling."""
    problem: str
    not_tuned: Mapping[str, str]


@dataclass(frozen=True)
class TorchTime:
    """What torch does for one statement. Its time is predicted, even with a GPU attached."""

    code: str
    ops: Mapping[str, float]
    """The microseconds of each."""
    time_us: float
    bytes: int
    flops: int
    """Of its matrix products."""
    waits: bool


@dataclass(frozen=True)
class Breakdown:
    """It is plain data, and JSON holds these names."""

    time_us: float | None
    kernels: Sequence[KernelTime]
    torch: Sequence[TorchTime]
    intermediates: Sequence[Intermediate]
    argument_bytes: int
    result_bytes: int
    floor_us: float
    """Of one kernel that only reads each argument and writes each result."""
    findings: Sequence[str]
    """The ids of what traces and the compiler show at these settings."""


def _finite(microseconds: float) -> float | None:
    return round(microseconds, 3) if math.isfinite(microseconds) else None


def _plain(value: object) -> object:
    """JSON has no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _fastest(context: Context, analyzer: LaunchAnalyzer, use: Use) -> tuple[Config, float]:
    if not (device := context.comparator.device):
        return analyzer.best_declared(use)
    configs = analyzer.contenders(use)
    times = analyzer.measure(use, configs, device, _TIMINGS)
    return configs[times.index(min(times))], min(times)


def _kernel(
    context: Context, analyzer: LaunchAnalyzer, use: Use, quoter: Quoter, pinned: Pinned
) -> KernelTime:
    config, time = _fastest(context, analyzer, use)
    options = analyzer.options(use, config)
    facts = analyzer.trusted_facts(use, config)
    compiled = facts if facts and facts.registers else None
    profile = analyzer.profile(use, config)
    place = of_profiles([(1, profile)], time, analyzer.target) if profile else None
    tiles = {
        n for n, value in options.items() if is_power_of_two(value) and value >= _SMALLEST_TILE
    }
    shown = {n: v for n, v in options.items() if v is not None and (n, v) != ("num_ctas", 1)}
    left = {n: why for n, why in pinned.get(use.view.kernel, {}).items() if why != IS_NO_TILE}
    return KernelTime(
        kernel=quoter.name(use.view.kernel),
        launches=use.repeats,
        time_us=_finite(use.repeats * time),
        config={name: _plain(value) for name, value in shown.items()},
        programs=profile.programs if profile else None,
        registers=compiled.registers if compiled else None,
        spill_bytes=compiled.spill_bytes if compiled else None,
        shared_bytes=compiled.shared_bytes if compiled else None,
        bound=place.bound if place else "",
        share=place.shares[place.bound] if place else None,
        problem="" if math.isfinite(time) else analyzer.misfit(use, config),
        not_tuned={name: quoter.without_lines(why) for name, why in left.items() if name in tiles},
    )


def _torch(work: Sequence[TorchWork], target: Target, quoter: Quoter) -> Iterator[TorchTime]:
    def microseconds(ops: Sequence[TorchWork]) -> float:
        return round(launcher_cost.torch_time(ops, target, constants_for(target)), 3)

    by_code: dict[str, list[TorchWork]] = defaultdict(list)
    quotes = {line: quoter.quote(line) for line in {op.line for op in work}}
    for op in work:
        quote = quotes[op.line]
        by_code[quote.code if quote else ""].append(op)
    for code, ops in by_code.items():
        by_name: dict[str, list[TorchWork]] = defaultdict(list)
        for op in ops:
            by_name[op.name.strip("_")].append(op)
        times = {name: microseconds(own) for name, own in by_name.items()}
        work_done = sum(op.bytes for op in ops), sum(op.flops for op in ops)
        yield TorchTime(code, times, microseconds(ops), *work_done, any(op.waits for op in ops))


def _updated_bytes(analyzer: LaunchAnalyzer, use: Use) -> int:
    """Of the tensors that a launch both reads and writes, and so moves twice."""
    profile = analyzer.profile(use, use.view.declared[0])
    memory = profile.memory if profile else ()
    read = {each.argument for each in memory if each.kind == "load"}
    stored = {each.argument: each.buffer_bytes for each in memory if each.kind == "store"}
    return sum(size for name, size in stored.items() if name in read)


def of_call(
    context: Context,
    analyzer: LaunchAnalyzer,
    operation: Operation,
    call: Call,
    draft: str,
    pinned: Pinned,
) -> Breakdown:
    """Its functions are named as in `draft`, from which the analyzer's text was made."""
    quoter = Quoter(analyzer.variant.text, analyzer.variant.setup.path, draft)
    uses = analyzer.uses(operation, call)
    footprint = analyzer.footprint(operation, call)
    moved = footprint.argument_bytes + footprint.result_bytes
    if not (footprint.result_bytes or footprint.intermediates) and len(uses) == 1:
        moved += _updated_bytes(analyzer, uses[0])
    return Breakdown(
        time_us=_finite(context.comparator.time(analyzer, operation, call)),
        kernels=[_kernel(context, analyzer, use, quoter, pinned) for use in uses],
        torch=list(_torch(analyzer.torch_work(operation, call), analyzer.target, quoter)),
        intermediates=[replace(t, kernel=quoter.name(t.kernel)) for t in footprint.intermediates],
        argument_bytes=footprint.argument_bytes,
        result_bytes=footprint.result_bytes,
        floor_us=round(cost.streaming(moved, analyzer.target), 3),
        findings=sorted({finding.id for finding in diagnose(analyzer, uses)}),
    )


def _size(count: int) -> str:
    return f"{digits.rough(count / 1e6)} MB" if count >= 1e5 else f"{count:,} bytes"


def _programs(kernel: KernelTime) -> str:
    return "1 program" if kernel.programs == 1 else f"{kernel.programs:,} programs"


def _kernel_line(kernel: KernelTime, basis: str) -> str:
    name = kernel.kernel + (f", {kernel.launches} launches" if kernel.launches > 1 else "")
    time = digits.time(kernel.time_us, basis) if kernel.time_us else "it does not fit the target"
    parts = [time, kernel.problem, " ".join(f"{k}={v!r}" for k, v in kernel.config.items())]
    if kernel.share is not None:
        parts.append(f"{_programs(kernel)}, {kernel.share:.0%} of the {kernel.bound} ceiling")
    if kernel.registers:
        spills = f"{kernel.spill_bytes:,} bytes spilled" if kernel.spill_bytes else "no spills"
        parts.append(
            f"{kernel.registers} registers, {spills}, {kernel.shared_bytes:,} bytes shared"
        )
    parts += (f"{name} is not tuned: {why}" for name, why in kernel.not_tuned.items())
    return f"- {name}: {'; '.join(filter(None, parts))}"


def _torch_line(each: TorchTime, basis: str) -> str:
    time = digits.time(each.time_us, "predicted") + (" predicted" if basis == "measured" else "")
    slowest = sorted(each.ops, key=lambda name: -each.ops[name])[:_MOST_LINES]
    shares = ", ".join(f"{name} {digits.rough(each.ops[name])}" for name in slowest)
    parts = [f"{time} ({shares})" if len(slowest) > 1 else f"{slowest[0]}, {time}"]
    parts += [f"{_size(each.bytes)} moved"] if each.bytes else []
    parts += [f"{digits.rough(each.flops / 1e9)} GFLOP"] if each.flops else []
    parts += ["the host waits for the GPU"] if each.waits else []
    return f"- torch{f', for `{each.code}`' if each.code else ''}: {'; '.join(parts)}"


def _heaviest(lines: Sequence[tuple[float, str]]) -> Iterator[str]:
    """In their own order."""
    kept = sorted(range(len(lines)), key=lambda i: -lines[i][0])[:_MOST_LINES]
    yield from (lines[i][1] for i in sorted(kept))
    if len(lines) > len(kept):
        yield f"- and {len(lines) - len(kept)} smaller ones"


def lines(breakdown: Breakdown, basis: str) -> Iterator[str]:
    yield from _heaviest(
        [(k.time_us or math.inf, _kernel_line(k, basis)) for k in breakdown.kernels]
    )
    yield from _heaviest([(each.time_us, _torch_line(each, basis)) for each in breakdown.torch])
    large = (each for each in breakdown.intermediates if each.bytes >= _NOTABLE_BYTES)
    yield from _heaviest(
        [
            (
                each.bytes,
                f"- an intermediate of {_size(each.bytes)}: {each.dtype}{list(each.shape)}, "
                f"`{each.argument}` of {each.kernel}",
            )
            for each in large
        ]
    )


def _kernel_limit(kernel: KernelTime, target: Target) -> str:
    name = kernel.kernel
    if kernel.time_us is None:
        return f"{name} does not fit the target"
    starting = kernel.launches * constants_for(target).launch_us
    if kernel.time_us < _NEAR_A_LAUNCH * starting:
        return f"{name} takes little more than any launch does"
    if (kernel.share or 0) * kernel.time_us / (kernel.time_us - starting) >= _SATURATED:
        remedy = "moving fewer bytes" if kernel.bound == "memory" else "less or cheaper arithmetic"
        but = "" if (kernel.share or 0) >= _SATURATED else " but for the cost of a launch"
        return f"{name} is near the {kernel.bound} ceiling{but}, so only {remedy} helps it"
    spills = (kernel.spill_bytes or 0) >= _NOTABLE_SPILL
    signs = [f"spills {kernel.spill_bytes:,} bytes a thread"] if spills else []
    if kernel.programs and kernel.programs < target.cores:
        signs.append(f"has {_programs(kernel)} for {target.cores} cores")
    return f"{name} {' and '.join(signs) or 'is near no ceiling of memory or arithmetic'}"


def limits(breakdown: Breakdown, target: Target) -> list[str]:
    """What holds it back, from the parts that take much of its time."""
    parts = [(k.time_us or math.inf, _kernel_limit(k, target)) for k in breakdown.kernels]
    in_torch = sum(each.time_us for each in breakdown.torch)
    total = in_torch + sum(time for time, _ in parts)
    if in_torch:
        what = "ops and waits" if any(each.waits for each in breakdown.torch) else "ops"
        parts.append((in_torch, f"torch's {what} take {in_torch / total:.0%} of the time"))
    parts.sort(key=lambda part: -part[0])
    found = [
        words for i, (time, words) in enumerate(parts) if not i or time > _NOTABLE_SHARE * total
    ]
    if (breakdown.time_us or 0) * (1 - _NOTABLE_SHARE) > total:
        found.insert(0, "the host cannot issue so many launches and ops as fast as they run")
    return list(dict.fromkeys(found))


def floor(breakdown: Breakdown) -> str:
    """Empty where it is no guide: for products, and for code that reads a part of a table."""
    multiplies = any(each.bound == "matrix" for each in breakdown.kernels)
    multiplies |= any(each.flops for each in breakdown.torch)
    if multiplies or breakdown.floor_us > (breakdown.time_us or math.inf):
        return ""
    sizes = f"{_size(breakdown.argument_bytes)} of arguments"
    if breakdown.result_bytes:
        sizes += f" and {_size(breakdown.result_bytes)} of results"
    time = digits.time(breakdown.floor_us, "predicted")
    return f"One launch that only read and wrote its {sizes} is predicted to take {time}."
