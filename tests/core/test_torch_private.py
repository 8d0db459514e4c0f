"""PyTorch's private names live in one module."""

import re

import pytest
import torch
from helpers import ROOT

from opkiln.core import torch_private
from opkiln.core.errors import OpkilnError

PRIVATE = re.compile(
    r"\b(?:torch|forward_ad|profiler)(?:\.\w+)*\._(?!_version__|_file__)\w"
    r"|from torch[\w.]* import .*\b_\w"
)


@pytest.mark.parametrize("name", [*torch_private.NAMES, *torch_private.VARIABLES])
def test_this_pytorch_has_the_name(name):
    if name.startswith("cuda_") and not torch.version.cuda:
        pytest.skip("needs a CUDA build of PyTorch")
    assert getattr(torch_private, name) is not None


def test_a_name_that_is_gone_gives_a_clear_error(monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "gone", "torch:_C._gone")
    with pytest.raises(OpkilnError, match=r"needs torch\._C\._gone, which PyTorch .* does not"):
        _ = torch_private.gone


def test_no_other_module_spells_one():
    files = (ROOT / "src").rglob("*.py")
    assert [f.name for f in files if PRIVATE.search(f.read_text())] == ["torch_private.py"]
