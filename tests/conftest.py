import os
import zlib
from pathlib import Path

# Set before PyTorch loads. Workers share the cores, and threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPKILN_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
# Only the tests of that check ask nvcc, which takes a second for each program.
os.environ.setdefault("OPKILN_ASK_NVCC", "0")
# Tests never read or change the user's own tuning results.
os.environ["OPKILN_TUNING_DIR"] = str(Path(__file__).parents[1] / "build" / "no-tuning")

import pytest
import torch
from hypothesis import HealthCheck, settings

from opkiln.backends.indexing import ceil_div
from opkiln.sim.bang import build as bang_build
from opkiln.sim.cuda import build as cuda_build

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("seeded-full", settings.get_profile("seeded"), max_examples=100)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the full matrix")


def pytest_configure(config):
    settings.load_profile("seeded-full" if config.getoption("--full") else "seeded")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and PyTorch sees none"))
        elif item.get_closest_marker("gpu") and item.get_closest_marker("caching"):
            is_off = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"
            item.add_marker(pytest.mark.skipif(is_off, reason="needs the caching allocator"))


@pytest.fixture
def fewer_cases(request):
    """Outside the full run, leave an operator three of its cases: other ones in each test.

    Nearly every case compiles a kernel of its own, which is most of the suite's time.
    """
    originals = []

    def fewer_cases(op):
        def some(samples, every=op.cases):
            cases = list(every(samples))
            step = ceil_div(len(cases), 3)
            return cases[seed % step :: step]

        if not request.config.getoption("--full"):
            originals.append((op, op.cases))
            object.__setattr__(op, "cases", some)

    seed = zlib.crc32(request.node.name.encode())
    yield fewer_cases
    for op, cases in originals:
        object.__setattr__(op, "cases", cases)


@pytest.fixture(scope="module")
def built_once():
    """For a program that is run many times: even a cache hit has to preprocess it."""
    with pytest.MonkeyPatch.context() as patch:
        for builder in (bang_build, cuda_build):
            images, build = {}, builder.build_program

            def once(*arguments, images=images, build=build, **keywords):
                if (key := repr((arguments, keywords))) not in images:
                    images[key] = build(*arguments, **keywords)
                return images[key]

            patch.setattr(builder, "build_program", once)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return torch.device("cpu") if request.param == "cpu" else torch.device("cuda", 0)
