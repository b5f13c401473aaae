"""The fast path that a rule writes for a chain, from the calls that were recorded."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from xeforge._core.calls import Call, Operation
from xeforge._core.errors import WorkerError
from xeforge._execution.workload import selection
from xeforge._execution.workload.variant import Variant
from xeforge._passes.offload import guards
from xeforge._passes.offload.chains import StepResult, Untranslatable
from xeforge._passes.offload.kernel import LONGEST_ROW, WHOLE_ROW, Kernel
from xeforge._passes.offload.launcher import LauncherWriter
from xeforge._passes.offload.lowering import Lowering
from xeforge._passes.offload.patch import FastPath, Region


def written(region: Region, forms: list[StepResult]) -> tuple[FastPath, int]:
    """For one call. Also gives the rank, for which the conditions only have a place."""
    assert region.chain is not None
    lowered = Lowering(region.chain, dict(zip(region.chain.steps, forms, strict=True)))
    writer = Kernel(lowered)
    name = f"{region.stem}_kernel"
    kernel = writer.write(name)
    launcher = LauncherWriter(lowered, writer).write(region.launcher, name)
    conditions = list(guards.of_chain(lowered))
    main = lowered.main.name
    if not writer.is_flat:
        longest = WHOLE_ROW if lowered.has_rows and not writer.loops else LONGEST_ROW
        conditions.append(f"{main}.shape[-1] <= {longest:_}")
    if lowered.place != "gpu":
        conditions += guards.for_host(needs_float64=any(f.dtype == "float64" for f in forms))
    size = guards.size_of(main, lowered.forms[lowered.main])
    return FastPath(tuple(conditions), main, size, (kernel,), (launcher,)), len(lowered.shape)


def with_ranks(fast: FastPath, ranks: set[int]) -> FastPath:
    test = f"== {min(ranks)}" if len(ranks) == 1 else f"in {tuple(sorted(ranks))}"
    conditions = (f"{fast.main}.ndim {test}" if c == guards.RANK else c for c in fast.conditions)
    return replace(fast, conditions=tuple(conditions))


def fused(region: Region, operation: Operation, original: Variant) -> FastPath:
    """For the calls that weigh most. Others keep the original path. Raises `Untranslatable`."""
    assert region.chain is not None
    served: dict[FastPath, list[tuple[Call, int]]] = defaultdict(list)
    reasons = []
    target = original.setup.target
    for call in sorted(operation.calls, key=selection.weight, reverse=True):
        try:
            job = "xeforge._driver.offload.jobs.forms"
            forms = original.ask(job, operation.entry, call, region.chain.steps)
            if not target.fp64_tflops and any(f.is_array and f.dtype == "float64" for f in forms):
                raise Untranslatable(f"it computes in float64, which the {target.name} lacks")
            fast, rank = written(region, forms)
            served[fast].append((call, rank))
        except (Untranslatable, WorkerError) as error:
            reasons.append(error.message)
    if not served:
        raise Untranslatable(reasons[0])
    best = max(served, key=lambda fast: sum(selection.weight(call) for call, _ in served[fast]))
    return with_ranks(best, {rank for _, rank in served[best]})
