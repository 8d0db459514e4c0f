"""PyTorch is imported only when it is needed, and the operators are registered whenever it is."""

import pytest
from helpers import EXAMPLES, python

WITHOUT_PYTORCH = """
import atexit, sys
from opkiln.cli import main
atexit.register(lambda: print("torch" in sys.modules))
main()
"""


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["run", "--help"],
        ["run", EXAMPLES / "cuda" / "vector_add.cu"],
        ["examples", EXAMPLES],
        ["problems"],
        ["problems", "gemm-fp16", "--starter", "triton", "--json"],
    ],
    ids=str,
)
def test_a_command_that_needs_no_tensor_does_not_import_pytorch(words):
    done = python("-c", WITHOUT_PYTORCH, *words)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "False"), done.stderr


@pytest.mark.parametrize(
    "imports",
    [
        "import opkiln, torch",
        pytest.param("import torch, opkiln", marks=pytest.mark.full),
        pytest.param("import opkiln, torch.nn", marks=pytest.mark.full),
        pytest.param("import opkiln.core.contract, torch", marks=pytest.mark.full),
        pytest.param("from opkiln import add; import torch", marks=pytest.mark.full),
    ],
)
def test_the_operators_are_registered_in_any_order_of_imports(imports):
    done = python("-c", f"{imports}; print(torch.ops.opkiln.relu.default)")
    assert done.stdout == "opkiln.relu.default\n", done.stderr
