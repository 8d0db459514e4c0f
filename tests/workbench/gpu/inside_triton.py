"""Triton on the simulated GPU."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from opkiln.workbench.user_code.gpu import simulated_gpu


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(
        shape, dtype=dtype, device=triton.runtime.driver.active.get_active_torch_device()
    )


@triton.jit
def add_up(x, total, lock, HOW: tl.constexpr):
    value = tl.load(x + tl.program_id(0))
    if HOW == "atomic":
        tl.atomic_add(total, value)
    elif HOW == "same value":
        tl.store(total, 1.0)
    elif HOW == "zero first":
        if tl.program_id(0) == 0:
            tl.store(total, 0.0)
        tl.atomic_add(total, value, sem="relaxed")
    else:
        while tl.atomic_cas(lock, 0, 1, sem=HOW) == 1:
            pass
        tl.store(total, tl.load(total) + value)
        tl.atomic_xchg(lock, 0, sem=HOW)


@pytest.mark.parametrize("how, expected", [("atomic", 4), ("acq_rel", 4), ("same value", 1)])
def test_programs_that_do_not_race(how, expected):
    total = zeros(1)
    add_up[(4,)](zeros(4) + 1, total, zeros(1, dtype=torch.int32), how)
    assert total.item() == expected
    warned = [f for f in simulated_gpu().findings if "does not change" in f.message]
    assert [f.severity for f in warned] == ["warning"] * (how == "same value")


@pytest.mark.parametrize("how", ["relaxed", "zero first"])
def test_programs_that_race(how):
    words = r"inside_triton.py:\d+: error: race: .*program \(1, 0, 0\) .* element 0 of `total`"
    with pytest.raises(RuntimeError, match=words):
        add_up[(4,)](zeros(4) + 1, zeros(1), zeros(1, dtype=torch.int32), how)


def test_faults_of_a_launch():
    lock = zeros(1, dtype=torch.int32)
    with pytest.raises(
        RuntimeError, match=r"program \(4, 0, 0\) reads element 4 of `x`, which has 4"
    ):
        add_up[(5,)](zeros(4), zeros(1), lock, "atomic")
    with pytest.raises(ValueError, match=r"`x` cannot be accessed .*cpu tensor"):
        add_up[(4,)](torch.zeros(4), zeros(1), lock, "atomic")
    with pytest.raises(RuntimeError, match="invalid argument"):
        add_up[(1, 65536)](zeros(4), zeros(1), lock, "atomic")
    with pytest.raises(RuntimeError, match="keeps waiting for a value in `lock`"):
        add_up[(1,)](zeros(4), zeros(1), lock + 1, "acq_rel")


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "rsqrt", "erf", "cos", "abs", "floor"])
def test_math_functions_are_methods_too(name):
    @triton.jit
    def apply(x, NAME: tl.constexpr):
        at = x + tl.arange(0, 4)
        tl.store(at, getattr(tl.load(at), NAME)())

    x = zeros(4) + 1.5
    expected = getattr(x, name)()
    apply[(1,)](x, name)
    torch.testing.assert_close(x, expected)


def test_the_compiler_refuses_what_the_interpreter_would_run():
    @triton.jit
    def leaves_a_loop(x):
        for i in range(4):
            if i > 2:
                break
            tl.store(x + i, 1.0)

    with pytest.raises(triton.CompilationError, match="Break"):
        leaves_a_loop[(1,)](zeros(4))


@triton.jit
def language(address, out, scale, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(address.to(tl.pointer_type(tl.bfloat16)) + at)
    for row in range(1):
        tl.store(out + row.to(tl.int64) * N + at, libdevice.tanh(x.to(tl.float32) * scale))
    tl.store(out + N + at, tl.where(x > -1 and not x > 2, max(x, 1.0), 0.0))
    tl.store(out + 2 * N + at, x.cumsum(0, reverse=True) + x.sum() + tl.argmax(x, 0))
    tl.store(out + 3 * N + at, (x.to(tl.float32) * 1.1).to(tl.float8e5).to(tl.float32))


def test_the_language_means_what_it_does_on_a_gpu():
    x, out = torch.arange(-3, 5, device="cuda").bfloat16(), zeros(4, 8)
    language[(1,)](x.data_ptr(), out, 0.5, 8)
    x = x.float()
    expected = [
        torch.tanh(x / 2),
        torch.where((x > -1) & (x <= 2), x.clamp(min=1), 0),
        x.flip(0).cumsum(0).flip(0) + x.sum() + 7,
        (x * 1.1).to(torch.float8_e5m2).float(),
    ]
    torch.testing.assert_close(out, torch.stack(expected))
