"""Writes a chain's launcher, and makes a fast path of it with the kernel and the guard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from xeforge._core.calls import Call
from xeforge._core.errors import WorkerError
from xeforge._core.target import Target
from xeforge._edit.names import claim
from xeforge._execution.workload import selection
from xeforge._passes.offload import guards
from xeforge._passes.offload.chains import ChainStep, StepInfo, Untranslatable
from xeforge._passes.offload.kernel import (
    LIBRARIES,
    LONGEST_ROW,
    WHOLE_ROW,
    KernelWriter,
    indented,
    wrapped,
)
from xeforge._passes.offload.lowering import Lowering, substituted
from xeforge._passes.offload.patch import FastPath, Region

_TILE = 2048
_WARPS = 4
"""That is 16 elements for each thread. A longer row gets more warps."""
_COPIES = {
    "gpu": ("{name}", ""),
    "torch": ("{name}.contiguous().to({device})", ".cpu()"),
    # NumPy may give an axis of one a negative stride, which torch refuses.
    "numpy": ("torch.tensor({name}.ravel(), device={device})", ".cpu().numpy()"),
}


class LauncherWriter:
    """Writes the function that copies arrays to the GPU, launches and returns the results."""

    def __init__(self, lowered: Lowering, kernel: KernelWriter) -> None:
        self._lowered = lowered
        self._kernel = kernel
        self._infos = lowered.infos
        self._fresh = partial(claim, taken={*lowered.chain.parameters, *LIBRARIES}, numbered=True)

    def _shape_of(self, step: ChainStep) -> str:
        lowered = self._lowered
        shape = self._infos[step].shape
        main = f"{lowered.main.name}.shape"
        axes = lowered.values[step].axes
        if axes == lowered.all_axes and shape == lowered.shape:
            return main
        if axes == lowered.all_axes - {-1} and lowered.has_rows:
            if step in lowered.dropped and shape == lowered.shape[:-1]:
                return f"{main}[:-1]"
            if step not in lowered.dropped and shape == (*lowered.shape[:-1], 1):
                return f"(*{main}[:-1], 1)"
        raise Untranslatable(f"`{step.name or 'its result'}` has a shape of its own")

    def _on_host(self, step: ChainStep) -> str:
        operands = {f"_{role}": self._on_host(each) for role, each in step.operands.items()}
        if any(self._infos[each].is_array for each in step.operands.values()):
            raise Untranslatable("the host needs a number that comes from an array")
        code = step.code.replace("= ", " ", 1) if step.is_update else step.code  # `+=` as `+`.
        return substituted(code, operands)

    def _tiling(self) -> tuple[list[str], str, list[str]]:
        """The lines before the launch, its grid, and its last arguments."""
        kernel = self._kernel
        main = self._lowered.main.name
        n, rows, block, tile = map(self._fresh, ("n", "rows", "block", "tile"))
        size = guards.size_of(main, self._infos[self._lowered.main])
        if kernel.is_flat:
            last = [n, f"BLOCK={_TILE}", f"num_warps={_WARPS}"]
            return [f"{n} = {size}"], f"(triton.cdiv({n}, {_TILE}),)", last
        is_whole = self._lowered.has_rows and not kernel.loops
        width = f"triton.next_power_of_2({n})"
        lines = [
            f"{n} = {main}.shape[-1]",
            f"{rows} = {size} // {n}",
            f"{block} = {width}" if is_whole else f"{block} = min({width}, {_TILE})",
            f"{tile} = max({_TILE} // {block}, 1)",
        ]
        across = "," if self._lowered.has_rows else f", triton.cdiv({n}, {block})"
        warps = f"max({block} // {_TILE // _WARPS}, {_WARPS})" if is_whole else _WARPS
        sizes = (f"{main}.shape[-{name.removeprefix('size')}]" for name in kernel.sizes)
        last = [rows, n, *sizes, f"ROWS={tile}", f"BLOCK={block}", f"num_warps={warps}"]
        return lines, f"(triton.cdiv({rows}, {tile}){across})", last

    def write(self, name: str, launched: str) -> str:
        lowered = self._lowered
        chain = lowered.chain
        kernel = self._kernel
        on_gpu = self._lowered.place == "gpu"
        send, fetch = _COPIES[lowered.place]
        lines, grid, last = self._tiling()
        device = f"{lowered.main.name}.device" if on_gpu else self._fresh("device")
        if not on_gpu:
            lines.append(f"{device} = _offload_device()")
        outs = {}
        for step in kernel.outputs:
            out = outs[step] = self._fresh(kernel.pointers[step].removesuffix("_ptr"))
            kind = [f"dtype=torch.{self._infos[step].dtype}", f"device={device}"]
            lines.append(wrapped(f"{out} = torch.empty", [self._shape_of(step), *kind], indent=4))
        arrays = (send.format(name=step.name, device=device) for step in kernel.arrays)
        numbers = (
            self._on_host(s) if self._infos[s].dtype == "float" else f"float({self._on_host(s)})"
            for s in kernel.numbers
        )
        strides = (f"{step.name}.stride(-2)" for step in kernel.strides)
        given = [*arrays, *outs.values(), *numbers, *strides, *last]
        launch = wrapped(f"{launched}[{grid}]", given, indent=8 if on_gpu else 4)
        on_its_gpu = [f"with getattr(torch, {device}.type).device({device}):", *indented([launch])]
        results = (outs[s] + fetch if s in outs else self._on_host(s) for s in chain.outputs)
        lines += [*(on_its_gpu if on_gpu else [launch]), f"return {', '.join(results)}"]
        return "\n".join([wrapped(f"def {name}", list(chain.parameters), ":"), *indented(lines)])


def fast_path_for(region: Region, infos: list[StepInfo]) -> tuple[FastPath, int]:
    """The fast path for one call, with a placeholder for its rank check, and the call's rank."""
    assert region.chain is not None
    lowered = Lowering(region.chain, dict(zip(region.chain.steps, infos, strict=True)))
    writer = KernelWriter(lowered)
    name = f"{region.stem}_kernel"
    kernel = writer.write(name)
    launcher = LauncherWriter(lowered, writer).write(region.launcher, name)
    conditions = list(guards.of_chain(lowered))
    main = lowered.main.name
    if not writer.is_flat:
        longest = WHOLE_ROW if lowered.has_rows and not writer.loops else LONGEST_ROW
        conditions.append(f"{main}.shape[-1] <= {longest:_}")
    if lowered.place != "gpu":
        conditions += guards.for_host(needs_float64=any(f.dtype == "float64" for f in infos))
    size = guards.size_of(main, lowered.infos[lowered.main])
    return FastPath(tuple(conditions), main, size, (kernel,), (launcher,)), len(lowered.shape)


def with_ranks(fast: FastPath, ranks: set[int]) -> FastPath:
    test = f"== {min(ranks)}" if len(ranks) == 1 else f"in {tuple(sorted(ranks))}"
    conditions = (f"{fast.main}.ndim {test}" if c == guards.RANK else c for c in fast.conditions)
    return replace(fast, conditions=tuple(conditions))


def fast_path(
    region: Region,
    calls: Sequence[Call],
    target: Target,
    describe: Callable[[Call, Sequence[ChainStep]], list[StepInfo]],
) -> FastPath:
    """The fast path that serves the heaviest calls. Raises `Untranslatable`."""
    assert region.chain is not None
    served: dict[FastPath, list[tuple[Call, int]]] = defaultdict(list)
    reasons = []
    for call in sorted(calls, key=selection.weight, reverse=True):
        try:
            infos = describe(call, region.chain.steps)
            if not target.fp64_tflops and any(f.is_array and f.dtype == "float64" for f in infos):
                raise Untranslatable(f"it computes in float64, which the {target.name} lacks")
            fast, rank = fast_path_for(region, infos)
            served[fast].append((call, rank))
        except (Untranslatable, WorkerError) as error:
            reasons.append(error.message)
    if not served:
        raise Untranslatable(reasons[0])
    best = max(served, key=lambda fast: sum(selection.weight(call) for call, _ in served[fast]))
    return with_ranks(best, {rank for _, rank in served[best]})
