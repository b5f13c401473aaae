"""Writes the function that sends a chain's arrays to its kernel, and returns the results."""

from __future__ import annotations

from xeforge._passes.offload import guards
from xeforge._passes.offload.chains import ChainStep, Untranslatable, fresh
from xeforge._passes.offload.kernel import LIBRARIES, Kernel, indented, wrapped
from xeforge._passes.offload.lowering import Lowering, substituted

_TILE = 2048
_WARPS = 4
"""Sixteen elements for each thread, which a longer row keeps to with more warps."""
_COPIES = {
    "gpu": ("{name}", ""),
    "torch": ("{name}.contiguous().to({device})", ".cpu()"),
    # NumPy may give an axis of one a negative stride, which torch refuses.
    "numpy": ("torch.tensor({name}.ravel(), device={device})", ".cpu().numpy()"),
}


class LauncherWriter:
    """Raises `Untranslatable`."""

    def __init__(self, lowered: Lowering, kernel: Kernel) -> None:
        self._lowered = lowered
        self._kernel = kernel
        self._forms = lowered.forms
        self._taken = {*lowered.chain.parameters, *LIBRARIES}

    def _shape_of(self, step: ChainStep) -> str:
        lowered = self._lowered
        shape = self._forms[step].shape
        main = f"{lowered.main.name}.shape"
        axes = lowered.values[step].axes
        if axes == lowered.every and shape == lowered.shape:
            return main
        if axes == lowered.every - {-1} and lowered.has_rows:
            if step in lowered.dropped and shape == lowered.shape[:-1]:
                return f"{main}[:-1]"
            if step not in lowered.dropped and shape == (*lowered.shape[:-1], 1):
                return f"(*{main}[:-1], 1)"
        raise Untranslatable(f"`{step.name or 'its result'}` has a shape of its own")

    def _on_host(self, step: ChainStep) -> str:
        operands = {f"_{role}": self._on_host(each) for role, each in step.operands.items()}
        if any(self._forms[each].is_array for each in step.operands.values()):
            raise Untranslatable("the host needs a number that comes from an array")
        return substituted(step.code.replace("= ", " ", step.is_update), operands)

    def _tiling(self) -> tuple[list[str], str, list[str]]:
        """The lines before the launch, its grid, and its last arguments."""
        kernel = self._kernel
        main = self._lowered.main.name
        n, rows, block, tile = (fresh(name, self._taken) for name in ("n", "rows", "block", "tile"))
        size = guards.size_of(main, self._forms[self._lowered.main])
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
        kernel = self._kernel
        is_there = self._lowered.place == "gpu"
        (send, fetch) = _COPIES[lowered.place]
        (lines, grid, last) = self._tiling()
        device = f"{lowered.main.name}.device" if is_there else fresh("device", self._taken)
        lines += [f"{device} = _offload_device()"] * (not is_there)
        outs = {
            s: fresh(kernel.pointers[s].removesuffix("_ptr"), self._taken) for s in kernel.outputs
        }
        for step, out in outs.items():
            kind = [f"dtype=torch.{self._forms[step].dtype}", f"device={device}"]
            lines.append(wrapped(f"{out} = torch.empty", [self._shape_of(step), *kind], indent=4))
        arrays = (send.format(name=step.name, device=device) for step in kernel.arrays)
        numbers = (
            self._on_host(step)
            if self._forms[step].dtype == "float"
            else f"float({self._on_host(step)})"
            for step in kernel.numbers
        )
        strides = (f"{step.name}.stride(-2)" for step in kernel.strides)
        given = [*arrays, *outs.values(), *numbers, *strides, *last]
        launch = wrapped(f"{launched}[{grid}]", given, indent=8 if is_there else 4)
        on_its_gpu = [f"with getattr(torch, {device}.type).device({device}):", *indented([launch])]
        results = (
            outs[s] + fetch if s in outs else self._on_host(s) for s in lowered.chain.outputs
        )
        lines += [*(on_its_gpu if is_there else [launch]), f"return {', '.join(results)}"]
        return "\n".join(
            [wrapped(f"def {name}", list(lowered.chain.parameters), ":"), *indented(lines)]
        )
