import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch
from typer.testing import CliRunner

import opkiln
from opkiln.cli import app
from opkiln.core import registry
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.dispatch import planning
from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.routes import run
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
OPERATORS = [op for op in registry.operators() if op.reference]
BY_NAME = {op.name: op for op in registry.operators()}


def torch_op(op):
    return getattr(getattr(torch.ops.opkiln, op.base), op.overload)


def unregister(op):
    """Take a test's own operator out again, so that later tests do not list it."""
    del registry._variants[op]


def random(*shape, dtype=torch.float32, device="cpu", seed=0):
    return Samples.seeded(dtype, seed=seed).random(*shape).to(device)


def qkv(heads, queries, keys, size, dtype=torch.float32):
    lengths = enumerate((queries, keys, keys))
    return [random(*heads, n, size, dtype=dtype, seed=seed) for seed, n in lengths]


def typical_case(op, device="cpu", dtype=None):
    """The operator's first case of some size whose tensors are contiguous."""
    for case in op.cases(Samples.seeded(dtype or op.dtypes[0], device)):
        tensors = oracle.tensors_of(op, case.arguments)
        if tensors[0].numel() > 1000 and all(x.is_contiguous() for x in tensors):
            return case.arguments
    raise AssertionError(f"{op.name} has no plain case of some size")


def assert_right(op, arguments, variant=None, grads=None, backend=None):
    """The accuracy rule, forward and backward."""

    def ours(*values):
        return run(op, values, backend, variant)

    expected = oracle.expected_outputs(op, arguments)
    assert first_mismatch(as_tuple(ours(*arguments)), expected) is None
    if oracle.is_differentiable(op, arguments):
        grads = grads or oracle.incoming_gradients(expected)
        got = oracle.backward_of(op, ours, arguments, grads)()
        mismatch = first_mismatch(got, oracle.expected_gradients(op, arguments, grads))
        assert mismatch is None, mismatch


@contextlib.contextmanager
def tuned_to(**parameters):
    """Plan every tunable variant as if the tuner had chosen these, where its space has them."""

    def tuned(op, variant, call):
        own = {name: value for name, value in parameters.items() if name in variant.space}
        return own if variant.lack(dataclasses.replace(call, tuned=own)) is None else None

    with mock.patch.object(planning, "_tuned", tuned):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


def assert_large_scores_are_right(dtype, device, queries, size=64, **choice):
    """Check attention where one rounding of a score is far more than 1.

    The accuracy rule allows anything there, but a query's weights must still sum to 1.
    """
    q, k, v = (x.to(device) for x in qkv((2,), queries, 150, size, dtype))
    loud = 30720.0 if dtype == torch.float16 else 133120.0
    equal = torch.full_like(q, loud), torch.full_like(k, loud)
    opposed = torch.full_like(q, loud), torch.full_like(k, -loud)
    # The first keys are far below the rest, so the maximum is large only for a while.
    rising = q.abs() * 100, torch.cat([-k[:, :140].abs() * 5000, k[:, 140:] / 100], 1)
    # Triton's interpreter sums K Q^T in another order than Q K^T, so there the sums must be exact.
    if choice.get("backend") == "triton":
        q, k = (q * 4).round() / 4, (k * 4).round() / 4
    for pair in (equal, opposed, rising, (q * 32, k * 32), (q * 4096, k * 4096)):
        leaf = v.clone().requires_grad_()
        out = opkiln.attention(*pair, leaf, **choice)
        (weights,) = torch.autograd.grad(out, leaf, torch.ones_like(out))
        assert out.isfinite().all()
        assert torch.allclose(weights.float().sum(1) / queries, torch.tensor(1.0).to(device), 0.01)
        if pair is equal or pair is opposed:
            assert torch.allclose(out.float(), v.float().mean(1, keepdim=True), atol=0.01)


def marked_findings(source):
    """Each case's marks are those since the case before, or within its own body."""
    cases, marks, is_open = {}, [], False
    for number, line in enumerate(source.read_text().splitlines(), start=1):
        if mark := re.search(r"  // (error|warning): ([\w-]+)$", line):
            marks.append((mark[2], mark[1], number))
        if case := re.match(r"CASE\((\w+)", line):
            cases[case[1]], is_open = marks, True
        if is_open and line.partition("  //")[0].endswith("}") and not line.startswith(" "):
            marks, is_open = [], False
    return cases


def opkiln_command(*arguments):
    """In this process. An `OpkilnError`, which `main` would print, is the result's `exception`."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def python(*arguments, cwd=None, **environment):
    """Run a fresh interpreter that imports this same opkiln."""
    env = {**os.environ, "PYTHONPATH": str(Path(opkiln.__file__).parents[1]), **environment}
    env = {name: str(value) for name, value in env.items()}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=300)


def script(code, **environment):
    done = python("-c", "import torch, opkiln as ok\n" + textwrap.dedent(code), **environment)
    assert done.returncode == 0, done.stderr
    return done


def as_leaf(x):
    """Return the tensor as an input that wants a gradient, unless it holds integers."""
    return x.detach().requires_grad_(x.is_floating_point() or x.is_complex())
