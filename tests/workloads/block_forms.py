"""A kernel for each way in which block pointers are written. All take the same arguments."""

import triton
import triton.language as tl
from triton.language import advance as step_on
from triton.language import make_block_ptr, store

ROWS_ONLY = tl.constexpr((0,))
block = tl.make_block_ptr


@triton.jit
def plain(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p_x = tl.make_block_ptr(x, (m, n), (n, 1), (i * B, 24), (B, 16), (1, 0))  # the source
    p_y = tl.make_block_ptr(
        base=y,  # the result
        order=(1, 0),
        shape=[m, n],
        strides=[n, 1],
        # Shifted to the left.
        offsets=[i * B, 0],
        block_shape=[B, 16],
    )
    tile = tl.load(
        p_x,
        boundary_check=(0, 1),
        padding_option="zero",
        eviction_policy="evict_last",
    )
    tl.store(p_y, (tile + 1).to(p_y.type.element_ty), boundary_check=[0])


@triton.jit
def negative_and_transposed(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    first = tl.program_id(0) * B - 3
    p = tl.make_block_ptr(x, (n // 2, m), (2, n), (-2, first), (32, B), (0, 1))
    q = tl.make_block_ptr(y, (m, n), (n, 1), (first, -1), (B, 32), (1, 0))
    tl.store(q, tl.load(p, boundary_check=(1, 0), padding_option="nan").T, boundary_check=(0, 1))


@triton.jit
def positional(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = make_block_ptr(x + i * n, n, 1, 30, B, 0)
    q = block(y + i * n, (n,), (1,), (i + 25), (B,), (0,))
    store(q, tl.load(p, None, None, (0), "zero", ".ca") + 1, None, 0, ".cg")


@triton.jit
def carried(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = tl.make_block_ptr(x, (m, n), (n, 1), (i * B, 0), (B, 8), (1, 0))
    q = tl.make_block_ptr(y, (m, n), (n, 1), (i * B, n - 8), (B, 8), (1, 0))
    for _ in range(tl.cdiv(n, 8)):
        tl.store(q, tl.load(p, boundary_check=(0, 1)), boundary_check=(0, 1))
        p, q = step_on(p, (0, 8)), q.advance([0, -8])
        tl.advance(p, (1, 1))


@triton.jit
def diagonal_in_a_while(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = tl.make_block_ptr(x, (m, n), (n, 1), (0, i), (4, 4), (1, 0))
    total, trips = tl.zeros((4, 4), tl.float32), 0
    while trips < 7:
        total += tl.load(p, boundary_check=(0, 1))
        if trips % 2 == 0:
            p = tl.advance(p, offsets=(trips + 3, 9 - trips))
        trips += 1
    tl.store(tl.make_block_ptr(y, (m, n), (n, 1), (4 * i, 0), (4, 4), (1, 0)), total)


@triton.jit
def names_rebound(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i, size, pitch = tl.program_id(0) * 4, m, n
    x = tl.make_block_ptr(x, (size, n), (pitch, 1), (i, 0), (4, 8), (1, 0))
    y = tl.make_block_ptr(y, (m, n), (n, 1), (i, 0), (4, 8), (1, 0))
    size, pitch, i = size - 9, pitch + 1, i + 1
    z = tl.advance(x, (15, 0))
    x = tl.load(z, boundary_check=(0,)) + tl.load(x)
    tl.store(y, x + size + pitch + i)


@triton.jit
def made_on_the_first_trip(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    for trip in tl.static_range(3):
        size = n - 10 * trip
        if trip == 0:
            p = tl.make_block_ptr(x, (size,), (1,), (0,), (B,), (0,))
        at = tl.program_id(0) * 64 + trip * B + tl.arange(0, B)
        tl.store(y + at, tl.load(p, boundary_check=(0,)))
        p = tl.advance(p, (B,))


@triton.jit
def name_reused(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = tl.make_block_ptr(x, (m, n), (n, 1), (i * B, 30), (B, 8), (1, 0))
    total = tl.sum(tl.load(p, boundary_check=(0, 1)), 0)
    p = tl.make_block_ptr(x, (n,), (1,), (33,), (8,), (0,))
    total += tl.load(p, boundary_check=(0,))
    p = tl.make_block_ptr(x, (n,), (1,), (0,), (4,), (0,))
    total += tl.sum(tl.load(p))
    for j in range(3):
        p = tl.make_block_ptr(x + j * n, (n,), (1,), (35,), (4,), (0,))
        total += tl.sum(tl.load(p, boundary_check=(0,)))
    tl.store(y + i * 8 + tl.arange(0, 8), total)


@triton.jit
def three_axes_in_tuples(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    shape, strides = (3, m // 3, n), (m // 3 * n, n, 1)
    at, tile = (tl.program_id(0) * 2, 4, 0), (0, 0, 32)
    sizes: tl.constexpr = (2, 4, 32)
    p = tl.make_block_ptr(x, shape, strides, at, sizes, (2, 1, 0))
    q = tl.make_block_ptr(y, shape, strides, at, sizes, (2, 1, 0))
    both = tl.load(p, boundary_check=(0, 1)) + tl.load(p.advance(tile), boundary_check=(0, 1, 2))
    tl.store(q, both, boundary_check=(0, 1))


@triton.jit
def chosen(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = (
        tl.make_block_ptr(x, (m, n), (n, 1), (8, 0), (B, 8), (1, 0))
        if FLAG
        else tl.make_block_ptr(x, (n, m), (1, n), (30, 2), (B, 8), (0, 1))
    )
    if i == 1:
        p = tl.make_block_ptr(x, (m.to(tl.int64) - 2, n), (n, 2), (9, 1), (B, 8), (1, 0))
    extra = tl.make_block_ptr(x, (n,), (1,), (i + 31,), (8,), (0,)) if FLAG else None
    p = tl.advance(p, (1, 0))
    tile = tl.load(p, boundary_check=ROWS_ONLY)
    if extra is not None:
        tile += tl.load(extra, boundary_check=(0,))[None, :]
    tile += tl.sum(tl.load(block(x, (n,), (1,), (i,), (4,), (0,)))) if FLAG else 0.5
    tl.store(y + i * 256 + tl.arange(0, B)[:, None] * 8 + tl.arange(0, 8)[None, :], tile)


@triton.jit
def checked_at_times(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = tl.make_block_ptr(x, (5, 9), (n, 1), (i, 4), (8, 8), (1, 0))
    axes: tl.constexpr = (1,) if FLAG else (0, 1)
    tile = tl.load(p, boundary_check=(0, 1) if FLAG else ()) + tl.load(p, boundary_check=axes)
    tile += tl.load(p, boundary_check=None, padding_option="zero")
    q = tl.make_block_ptr(y, (m, 5), (n, 1), (i * 8, 0), (8, 8), (1, 0))
    q.store(tile + p.load(boundary_check=(0,)), boundary_check=() if FLAG else (1,))


@triton.jit
def fetch(pointer, AXES: tl.constexpr, PAD: tl.constexpr = ""):
    return tl.load(pointer, boundary_check=AXES, padding_option=PAD)


@triton.jit
def sum_along(
    total,
    tiles,
    trips,
):
    for _ in range(trips):
        total += fetch(tiles, (0, 1))
        tiles = tl.advance(tiles, (0, 8))
    return total, tiles


@triton.jit
def tile_of(base, m, n, row, B: tl.constexpr):
    return tl.make_block_ptr(base, (m, n), (n, 1), (row, 0), (B, 8), (1, 0))


@triton.jit
def through_helpers(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    row = tl.program_id(0) * B
    total, p = sum_along(tl.zeros((B, 8), tl.float32), tile_of(x, m, n, row - 1, B), 2)
    total, _ = sum_along(total, trips=3, tiles=p)
    line = tl.make_block_ptr(x, (n,), (1,), (30,), (8,), (0,))
    total += fetch(line, (0,), "nan")[None, :] + fetch(x + tl.arange(0, 8), ())[None, :]
    tl.store(tile_of(y, m, n, row, B), total, boundary_check=(0,))


@triton.jit
def swapped(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    p = tl.make_block_ptr(x, (n,), (1,), (i,), (B,), (0,))
    q = tl.make_block_ptr(x + 5, (m,), (n,), (0,), (B,), (0,))
    total = tl.zeros((B,), tl.float32)
    for _ in range(5):
        total = total * 2 + tl.load(p, boundary_check=(0,))
        p, q = q, tl.advance(p, (B,))
    tl.store(y + i * B + tl.arange(0, B), total)


@triton.jit
def either_kind(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    if FLAG:
        p = tl.make_block_ptr(x, (n,), (1,), (tl.program_id(0) * B,), (B,), (0,))
    else:
        at += 0
        p = x + at
    q = p
    if FLAG:
        values = tl.load(tl.advance(q, (10,)), boundary_check=(0,))
    else:
        q += 10
        values = tl.load(q, mask=at + 10 < n, other=0.0)
    tl.store(y + at, values + tl.load(p))


@triton.jit
def twice(value):
    return 2 * value


@triton.jit
def computed_arguments(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    i = tl.program_id(0)
    start = tl.load(x + i).to(tl.int32) - 2
    p = tl.make_block_ptr(x, (twice(m),), (i + 1,), (start if FLAG else i << 4,), (32,), (0,))
    p = tl.advance(p, (twice(i) - 1,))
    tl.store(y + i * 32 + tl.arange(0, 32), tl.load(p, boundary_check=(0,)))


@triton.jit
def load_checked(tile, first, second, pad):
    if first and second:
        values = tl.load(tile, boundary_check=(0, 1), padding_option=pad)
    elif first:
        values = tl.load(tile, boundary_check=(0,), padding_option=pad)
    else:
        values = tl.load(tile)
    return values


@triton.jit
def add_tiles(total, keys, bias, trace, first, last, TRACED: tl.constexpr):
    for _ in tl.range(first, last, 8, num_stages=2):
        total += load_checked(keys, True, TRACED, "zero")
        if bias is not None:
            total += load_checked(bias, True, True, "zero")
            bias = tl.advance(bias, (0, 8))
        if TRACED:
            tl.store(trace, total.to(trace.type.element_ty), boundary_check=(0, 1))
            trace = tl.advance(trace, (0, 8))
        keys = tl.advance(keys, (0, 8))
    return total


@triton.jit
def optional_arguments(x, y, m, n, B: tl.constexpr, FLAG: tl.constexpr):
    row = tl.program_id(0) * 4
    keys = tl.make_block_ptr(x, (6, 20), (n, 1), (row, 0), (4, 8), (1, 0))
    if row > m:
        keys = tl.advance(keys, (1, 0))
        tl.store(keys, 0.0)
        return
    if FLAG:
        bias = tl.make_block_ptr(x, (m, n), (n, 1), (row + 15, 20), (4, 8), (1, 0))
        trace = tl.make_block_ptr(y + 8 * n, (7, 21), (n, 1), (row, 0), (4, 8), (1, 0))
    else:
        bias, trace = None, 0
    total = add_tiles(tl.zeros((4, 8), tl.float32), keys, bias, trace, 0, 24, FLAG)
    total = add_tiles(total, tl.advance(keys, (0, 16)), None, trace, 0, 8, False)
    tl.store(tl.make_block_ptr(y, (m, n), (n, 1), (row, 0), (4, 8), (1, 0)), total)
