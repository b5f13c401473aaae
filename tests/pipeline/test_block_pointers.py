"""Block pointers through the `port` stage of the command."""

from support import write, xeforge

KERNELS = """
@triton.jit
def product(acc, a_tiles, b_tiles, k, BK: tl.constexpr):
    for _ in range(0, k, BK):
        a = tl.load(a_tiles, boundary_check=(0, 1))
        acc = tl.dot(a, tl.load(b_tiles, boundary_check=(0, 1)), acc)
        a_tiles, b_tiles = tl.advance(a_tiles, (0, BK)), tl.advance(b_tiles, (BK, 0))
    return acc


@triton.jit
def linear_kernel(a, b, bias, gain, c, m, n, k, T: tl.constexpr):
    i, j = tl.program_id(0) * T, tl.program_id(1) * T
    p_a = tl.make_block_ptr(a, (m, k), (k, 1), (i, 0), (T, T), (1, 0))
    p_b = tl.make_block_ptr(b, (k, n), (n, 1), (0, j), (T, T), (1, 0))
    p_gain = tl.make_block_ptr(gain, (n,), (1,), (j,), (T,), (0,)) if gain is not None else None
    acc = product(tl.zeros((T, T), tl.float32), p_a, p_b, k, T)
    if gain is not None:
        acc *= tl.load(p_gain, boundary_check=(0,))[None, :]
    if bias is not None and k == 77777777:
        p_bias = tl.make_block_ptr(bias, (n,), (1,), (j,), (T,), (0,))
        acc += tl.load(p_bias, boundary_check=(0,))[None, :]
    tl.store(
        tl.make_block_ptr(c, (m, n), (n, 1), (i, j), (T, T), (1, 0)), acc, boundary_check=(0, 1)
    )


def linear(a, b, gain, bias=None):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    linear_kernel[(triton.cdiv(m, 16), triton.cdiv(n, 16))](a, b, bias, gain, c, m, n, k, 16)
    return c


@triton.jit
def unused_kernel(x, n):
    tl.store(tl.make_block_ptr(x, (n,), (1,), (0,), (16,), (0,)), 0, boundary_check=(0,))


if __name__ == "__main__":
    linear(*(torch.randn(shape, device="cuda") for shape in ((20, 40), (40, 24), (24,))))
"""


def test_what_ran_is_migrated_and_the_rest_is_reported(tmp_path):
    lines = write(tmp_path / "k.py", KERNELS).read_text().splitlines()
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "a100", "--stages", "port", "--write")
    linear, result = done.operation("linear"), (tmp_path / "k.py").read_text()
    assert done.status == 0 and linear["ported"], done.err
    assert [(step["name"], step["kept"]) for step in linear["steps"]] == [("block-pointers", True)]
    left = [line for line in result.splitlines() if "make_block_ptr" in line]
    assert [line.split("make_block_ptr(")[1][:2] for line in left] == ["bi", "x,"]
    errors = [f for f in linear["findings"] + done.report["findings"] if f["severity"] == "error"]
    assert [lines[f["line"] - 1] for f in errors] == left
    assert all(f["message"].count("never reaches") == 1 for f in errors)
    assert sum(f["severity"] == "ported" for f in linear["findings"]) == 4
