"""What is slow to compile: the card's limits, the autotuner, `do_bench` and `torch.compile`."""

import pytest
import torch
import triton
import triton.language as tl

from opkiln.workbench.user_code.gpu import simulated_gpu


@triton.jit
def product(a, b, c, K, STEP: tl.constexpr):
    rows, inner = tl.arange(0, 32), tl.arange(0, STEP)
    sums = tl.zeros((32, 32), tl.float32)
    for k in range(0, K, STEP):
        left = tl.load(a + rows[:, None] * K + k + inner[None, :])
        sums += tl.dot(left, tl.load(b + (k + inner[:, None]) * 32 + rows[None, :]))
    tl.store(c + rows[:, None] * 32 + rows[None, :], sums)


@pytest.fixture
def operands():
    return [torch.rand(shape, device="cuda") for shape in ((32, 256), (256, 32), (32, 32))]


def test_too_much_shared_memory_for_the_card(operands):
    with pytest.raises(triton.OutOfResources, match=f"Hardware limit: {99 << 10}"):
        product[(1,)](*operands, 256, 128, num_stages=6)


def test_the_tuner_runs_each_configuration_that_fits(operands):
    steps = ((128, 6), (32, 2), (16, 2))
    configs = [triton.Config({"STEP": step}, num_stages=stages) for step, stages in steps]
    tuned, before = triton.autotune(configs, ["K"])(product), simulated_gpu().launches["product"]
    assert triton.testing.do_bench(lambda: tuned[(1,)](*operands, 256)) > 0
    assert tuned.best_config is configs[1] and simulated_gpu().launches["product"] == before + 3
    a, b, c = operands
    assert 1e-5 < ((c - a @ b) / c).abs().max() < 2e-3  # A GPU rounds the operands to TF32.


def test_a_compiled_kernel_knows_its_registers(operands):
    compiled = product.warmup(*operands, 256, 32, grid=(1,))
    compiled[(1, 1, 1)](*operands, 256, 32)
    assert 16 < compiled.n_regs <= 255 and ".target sm_86" in compiled.asm["ptx"]


@triton.jit
def later_unless_zero(earlier, later):
    if later == 0:
        later = earlier
    return later


def test_a_scan_whose_function_branches():
    @triton.jit
    def fill_forward(x):
        at = x + tl.arange(0, 8)
        tl.store(at, tl.associative_scan(tl.load(at), 0, later_unless_zero))

    x = torch.tensor([1, 0, 0, 4, 0, 6, 0, 0], device="cuda")
    fill_forward[(1,)](x)
    assert x.tolist() == [1, 1, 1, 4, 4, 6, 6, 6]


def test_torch_compile_traces_a_whole_graph():
    model, x = torch.nn.Linear(4, 2).cuda(), torch.ones(3, 4, device="cuda")
    compiled = torch.compile(lambda x: model(x).relu(), mode="reduce-overhead", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x).relu())
