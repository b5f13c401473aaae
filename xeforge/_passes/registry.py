"""The rules that a pattern's file may name."""

from __future__ import annotations

from collections.abc import Callable

from xeforge._passes.blocks.rule import migrate_block_pointers
from xeforge._passes.rules import (
    block_loads,
    coalescing,
    descriptors,
    dot_operands,
    exponents,
    float64,
    guarded_hints,
    hoisting,
    int8_weights,
    kernel_fusion,
    launcher_copies,
    online_softmax,
    persistent,
    port_host,
    port_kernels,
    repeated_loads,
    split_k,
    tile_order,
    torch_fusion,
    widths,
)
from xeforge._passes.subject import Matcher

MATCHERS: dict[str, Matcher] = {
    rule.__name__: rule
    for rule in (
        *(hoisting.hoist_loads, hoisting.hoist_scales, exponents.fold_into_exp2),
        *(online_softmax.join_softmax_passes, float64.drop_fp64, widths.widen_offsets),
        *(int8_weights.take_int8_weight, kernel_fusion.fuse_kernels, torch_fusion.fuse_torch_ops),
        *(coalescing.merge_programs, coalescing.swap_indices, block_loads.load_blocks),
        *(guarded_hints.align_sizes, guarded_hints.drop_masks, repeated_loads.reuse_loads),
        *(launcher_copies.find_copies, persistent.make_persistent, split_k.split_sum),
    )
}
"""Each is given one function at a time, and finds the cases in it."""
EDITORS: dict[str, Callable[..., None]] = {
    rule.__name__: rule
    for rule in (
        *(
            dot_operands.narrow_dot_operands,
            tile_order.group_tile_order,
            descriptors.describe_tiles,
        ),
        *(port_kernels.use_portable_libdevice, port_kernels.replace_ptx, port_kernels.narrow_fp64),
        *(port_host.follow_tensors, port_host.switch_options, port_host.respell_grf_mode),
        migrate_block_pointers,
    )
}
"""Each is given an editor and an occasion, and mends all of that occasion's findings at once."""
