import pytest
import torch
import triton
import triton.language as tl

from xeforge._backends import backend_for, catalogue


def test_every_target_names_its_sources():
    assert {"t4", "a10", "l40s", "rtx3090", "rtx5090", "h20", "gh200"} < set(catalogue.names())
    for target in map(catalogue.named, catalogue.names()):
        assert target.sources and set(target.unconfirmed) <= set(vars(target))


@triton.jit
def square(a_ptr, out_ptr, n, T: tl.constexpr):
    at = tl.arange(0, T)[:, None] * n + tl.arange(0, T)[None, :]
    acc = tl.zeros((T, T), tl.float32)
    for k in range(0, n, T):
        acc = tl.dot(tl.load(a_ptr + at + k), tl.load(a_ptr + at + k * n), acc)
    tl.store(out_ptr + at, acc)


def facts(target, n=256, tile=64, **options):
    a = torch.empty(256, 256, dtype=torch.float16)
    backend = backend_for(catalogue.named(target))
    arguments = {"a_ptr": a, "out_ptr": a, "n": n, "T": tile}
    return backend.compile_facts(backend.specialise(square, arguments, options))


@pytest.mark.versions
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("a100", "mma.sync"),
        ("a10", "mma.sync"),
        ("h100", "wgmma"),
        ("b200", "tcgen05"),
        ("rtx5090", "mma.sync"),
    ],
)
def test_each_architecture_gets_its_own_matrix_instruction(target, instruction):
    found = facts(target)
    assert found.fits and found.matrix_instructions[0].startswith(instruction)
    assert found.pipelined and found.registers > 16 and found.shared_bytes >= 16384
    assert backend_for(catalogue.named(target)).has_warp_groups == (instruction != "mma.sync")


@pytest.mark.versions
def test_triton_neither_pipelines_nor_uses_matrix_units_on_a_t4():
    found, target = facts("t4", tile=32), catalogue.named("t4")
    assert found.fits and not found.matrix_instructions and not found.pipelined
    assert not target.matrix_tflops and not backend_for(target).has_async_copies


@pytest.mark.versions
def test_the_specialisation_is_that_of_the_launch():
    assert set(facts("a100").load_bits.values()) == {128}
    assert set(facts("a100", n=255).load_bits.values()) == {16}


@pytest.mark.versions
def test_too_much_shared_memory_does_not_fit_and_too_few_warps_spill():
    assert "bytes of shared memory, and the l4 allows 101,376" in facts("l4", num_stages=9).problem
    assert facts("a100", num_warps=1, maxnreg=64).spill_bytes > 0
