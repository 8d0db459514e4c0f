"""Every CUDA variant compiles, with no GPU."""

import contextlib
import ctypes
import functools
import itertools
import re

import pytest
import torch
from helpers import BY_NAME, OPERATORS, ROOT
from plans import launches, plans_of, resources

from opkiln.backends.cuda.compiler import OPTIONS, compile_kernel, text_of
from opkiln.backends.cuda.limits import OLDEST_ARCH
from opkiln.core import registry
from opkiln.core.call import Target
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import NoKernelError, OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tuning import Hardware
from opkiln.workbench.support import plans as planning
from opkiln.workbench.support.workloads import shapes_of, workloads

SLOW = "Performance Loss"  # how the assembler warns, as when it serializes wgmma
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
        binary = compile_kernel(source, arch)
        assert binary.cubin.startswith(b"\x7fELF") and SLOW not in binary.report, binary.report


def test_a_card_that_is_newer_than_nvrtc_gets_the_code_of_its_generation():
    launch, *_ = launches(plans_of(BY_NAME["relu"], (torch.ones(64),), 109))
    assert re.search(r"'sm_10\d'", compile_kernel(launch.source, 109).report)
    with pytest.raises(OpkilnError, match="cannot compile for sm_990"):
        compile_kernel(launch.source, 990)


@functools.cache
def nvrtc_12():
    folder = ROOT / "build" / "nvrtc12" / "nvidia" / "cuda_nvrtc" / "lib"
    if not folder.is_dir():
        pytest.skip("needs NVRTC 12, which `make test-all` installs")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.12*")))
    return ctypes.CDLL(folder / "libnvrtc.so.12")


def compiled_by_nvrtc_12(source, arch):
    """Return the status and the log."""
    nvrtc, program, size = nvrtc_12(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [each.encode() for each in (f"--gpu-architecture={arch}", *OPTIONS)]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text_of(source).encode(), None, 0, None, None)
    nvrtc.nvrtcAddNameExpression(program, f"ok::{source.entry}".encode())
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 9)(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status, log.value.decode()


@pytest.mark.full
@pytest.mark.parametrize("op", BENCHMARKED, ids=lambda op: op.name)
def test_nvrtc_12_compiles_the_workloads_without_a_loss_of_speed(op):
    variants = [None, *(each.name for each in registry.variants(op, "cuda") if each.min_arch >= 90)]
    sources = set()
    for workload, variant in itertools.product(workloads(op, "cuda"), variants):
        with contextlib.suppress(NoKernelError):
            found = launches(plans_of(op, shapes_of(workload), 90, variant))
            sources |= {launch.source for launch in found}
    assert sources
    for source in sources:
        status, log = compiled_by_nvrtc_12(source, "sm_90a")
        assert status == 0 and "Used" in log and SLOW not in log, log


@pytest.mark.parametrize("largest", [1, 2, 8, 16])
def test_clusters_are_no_larger_than_the_device_allows(largest):
    target = Target("cuda", 90, 16, largest_cluster=largest)
    rows, square = (torch.empty(n, 151936 if n < 99 else n, device="meta") for n in (32, 4096))
    plans = planning.plans_of(BY_NAME["softmax"], (rows, -1), target, None, True)
    plans += planning.plans_of(BY_NAME["matmul"], (square.half(),) * 2, target, None, True)
    used = max(step.cluster for step in launches(plans))
    assert used == largest if largest >= 8 else used <= largest


@pytest.mark.parametrize("name, variant", [("NVIDIA H20", "registers"), ("NVIDIA H200", "bf16x3")])
def test_float32_products_avoid_weak_tensor_cores(name, variant):
    x, target = torch.empty(4096, 4096, device="meta"), Hardware("cuda", 90, 78, name)
    assert planning.plans_of(BY_NAME["matmul"], (x, x), target, None, False)[0].variant == variant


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


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize(
    "width",
    [16384, *(pytest.param(n, marks=pytest.mark.full) for n in (768, 5120, 8192, 12288, 65536))],
)
def test_norms_do_not_spill_at_other_widths(name, width):
    x = torch.empty(8192, width, dtype=torch.bfloat16, device="meta")
    parameters = [x[0]] * (2 if name == "layer_norm" else 1)
    for launch in launches(plans_of(BY_NAME[name], (x, *parameters, 1e-5), 90)):
        assert resources(compile_kernel(launch.source, 90))[1] == 0, launch.source.entry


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
