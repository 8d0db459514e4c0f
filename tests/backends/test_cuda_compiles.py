"""Every CUDA variant compiles, with no GPU."""

import pytest
import torch
from helpers import OPERATORS
from plans import launches, plans_of, resources

from opkiln.backends.cuda.compiler import OLDEST_ARCH, compile_kernel
from opkiln.core import registry
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import NoKernelError
from opkiln.core.samples import Samples
from opkiln.workbench.support.workloads import shapes_of, workloads

ARCHITECTURES = (75, 80, 89, 90, 100, 120)
BENCHMARKED = [op for op in OPERATORS if workloads(op, "cuda")]


def test_every_operator_has_a_gpu_workload():
    """The tests of spills and scratch look only at workloads."""
    assert {op.base for op in BENCHMARKED} == {op.base for op in OPERATORS}


def matrix():
    for op in OPERATORS:
        sizes = {dtype.itemsize: dtype for dtype in reversed(op.dtypes)}
        dtypes = op.dtypes if op.terms else tuple(sizes.values())  # moved data is only a size
        for variant in registry.variants(op, "cuda"):
            lowest = max(variant.min_arch, OLDEST_ARCH)
            newest = variant.max_arch or ARCHITECTURES[-1]
            own = [d for d in variant.dtypes or op.dtypes if d in dtypes]
            narrow = next((d for d in (torch.bfloat16, torch.float16) if d in own), own[0])
            quick = [(lowest, narrow), (90, own[0])][: 1 if variant.name == "naive" else 2]
            for arch in (a for a in ARCHITECTURES if lowest <= a <= newest):
                for dtype in own:
                    name = f"{op.name}-{variant.name}-{variant.layout}-{dtype_name(dtype)}-{arch}"
                    marks = [] if (arch, dtype) in quick else [pytest.mark.full]
                    yield pytest.param(op, variant.name, dtype, arch, id=name, marks=marks)


@pytest.mark.parametrize("op, variant, dtype, arch", list(matrix()))
def test_variant_compiles(op, variant, dtype, arch, pytestconfig):
    """One instance of each kernel; the full matrix compiles every instance for the H100."""
    every = pytestconfig.getoption("--full") and arch == 90
    sources = {}
    for case in op.cases(Samples.seeded(dtype)):
        try:
            plans = plans_of(op, case.arguments, arch, variant)
        except NoKernelError:  # A variant may refuse some cases, but not all of them.
            continue
        for launch in launches(plans):
            entry = launch.source.entry
            kernel = (entry.partition("<")[0], len(launch.arguments), "Grad" in entry)
            sources.setdefault(entry if every else kernel, launch.source)
    assert sources
    for source in sources.values():
        assert compile_kernel(source, arch).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=[pytest.mark.full] * (op.base != "matmul")) for op in BENCHMARKED],
    ids=lambda op: op.name,
)
def test_benchmarked_kernels_do_not_spill(op):
    for workload in workloads(op, "cuda"):
        arguments = shapes_of(workload)
        found = launches(plans_of(op, arguments, 90))
        assert found
        for launch in found:
            registers, stack = resources(compile_kernel(launch.source, 90))
            assert stack == 0, launch.source.entry
            assert registers * launch.block[0] * launch.block[1] <= 65536


@pytest.mark.parametrize("op", BENCHMARKED, ids=lambda op: op.name)
def test_scratch_is_small(op):
    for workload in workloads(op, "cuda"):
        arguments = shapes_of(workload)
        nbytes = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
        allowed = op.scratch_allowance(*arguments) if op.scratch_allowance else nbytes // 100
        for arch in (80, 90):
            plans = plans_of(op, arguments, arch, backward=allowed < nbytes)
            assert launches(plans)
            for plan in plans:
                assert sum(plan.scratch) <= allowed + 4 * 2**20
