"""What the interpreter sees besides values: bounds, races and waiting."""

import pytest
import torch
import triton
import triton.language as tl

from xeforge._core.errors import CannotRun, KernelFault

pytestmark = [pytest.mark.versions, pytest.mark.usefixtures("interpreter")]


@triton.jit
def peek(x_ptr, out_ptr, at):
    tl.store(out_ptr, tl.load(x_ptr + at))


@pytest.mark.parametrize("at", [-1, 10, 1 << 40])
def test_an_access_out_of_bounds_names_its_line_and_element(at):
    line = peek.fn.__code__.co_firstlineno + 2
    with pytest.raises(KernelFault, match=rf"checks.py:{line} reads out of bounds"):
        peek[(1,)](torch.zeros(10), torch.zeros(1), at)


@triton.jit
def shared(out_ptr, lock_ptr, HOW: tl.constexpr):
    if HOW == "same value":
        tl.store(out_ptr, 5)
    elif HOW == "different values":
        tl.store(out_ptr, tl.program_id(0))
    elif HOW == "atomic":
        tl.atomic_add(out_ptr, 1)
    elif HOW == "unlocked":
        tl.store(out_ptr, tl.load(out_ptr) + 1)
    elif HOW == "locked":
        while tl.atomic_cas(lock_ptr, 0, 1) == 1:
            pass
        tl.store(out_ptr, tl.load(out_ptr) + 1)
        tl.atomic_xchg(lock_ptr, 0)
    else:
        while tl.atomic_add(lock_ptr, 0) != tl.program_id(0):
            pass
        tl.atomic_add(lock_ptr, 1)


def launch_shared(how):
    out = torch.zeros(1, dtype=torch.int32)
    shared[(5,)](out, torch.zeros_like(out), how)
    return out.item()


@pytest.mark.parametrize("how", ["same value", "atomic", "locked"])
def test_orderly_sharing_is_no_race(interpreter, how):
    assert launch_shared(how) == 5
    assert not interpreter.observed.races


@pytest.mark.parametrize("how", ["different values", "unlocked"])
def test_races_are_found(interpreter, how):
    launch_shared(how)
    assert "races on element 0 of `out_ptr`" in interpreter.observed.races[0]


def test_programs_that_wait_for_one_another_cannot_be_judged():
    with pytest.raises(CannotRun, match="wait on one another"):
        launch_shared("in turn")


@triton.jit
def through_table(table_ptr):
    tl.store(tl.load(table_ptr).to(tl.pointer_type(tl.float32)), 1.0)


def test_a_raw_address_is_never_followed():
    victim = torch.zeros(1)
    with pytest.raises(CannotRun, match="raw address"):
        through_table[(1,)](torch.tensor([victim.data_ptr()]))
    assert victim.item() == 0
