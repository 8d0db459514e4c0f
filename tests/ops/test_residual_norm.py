"""The private operator that fuses dropout, a residual sum, a norm and a cast."""

import math
from functools import partial

import pytest
import torch
from helpers import BY_NAME, random
from plans import launches, plans_of, resources
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opkiln as ok
from opkiln.backends.checking import checking
from opkiln.backends.cuda.compiler import compile_kernel
from opkiln.ops import residual_norm as module
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import Expected, first_mismatch

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
FULL, EPS = pytest.mark.full, 1e-2
residual_norm = partial(module.residual_norm, backend="cuda")


def leaves(shape, dtypes, device):
    """Make x, the branch, the weight and the bias. A dtype of None leaves one out."""
    shapes = (shape, shape, shape[-1:], shape[-1:])
    return [
        dtype and random(*own, dtype=dtype, device=device, seed=seed).requires_grad_()
        for seed, (own, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]


def kept(shape, rate, device):
    """Tell which elements the next draw keeps."""
    x = torch.zeros(shape, device=device)
    return residual_norm(x, x + 1, None, None, EPS, centered=False, dropout_p=rate)[0] != 0


def assert_sum(got, *terms):
    """Check a sum that was rounded once, given its float64 terms."""
    rounding = torch.finfo(got.dtype).eps * sum(terms).abs() + 2**-22 * sum(map(abs, terms))
    assert ((got.double() - sum(terms)).abs() <= rounding + 2**-24).all()


def check(tensors, used, rate=0.0, **options):
    """Hold each step to the accuracy rule. `used` names the results that get a gradient."""
    x, branch, weight, bias = tensors
    torch.manual_seed(0)
    factor = kept(x.shape, rate, x.device).double() / (1 - rate) if rate else 1
    call = partial(residual_norm, *tensors, EPS, dropout_p=rate, **options)
    torch.manual_seed(0)
    with torch.no_grad():
        s = call(keeps_sum=True, saves_copy=False)[0].detach().clone()
    assert_sum(s, x.double(), *([] if branch is None else [branch.double() * factor]))

    torch.manual_seed(0)
    with checking():
        results = dict(zip(("s", "y", "narrow"), call(), strict=True))
        outputs = [results[name] for name in used]
        grads = [
            random(*x.shape, dtype=each.dtype, device=x.device, seed=9 + at)
            for at, each in enumerate(outputs)
        ]
        wanted = [each for each in tensors if each is not None and each.requires_grad]
        got = dict(zip(wanted, torch.autograd.grad(outputs, wanted, grads), strict=True))

    op = BY_NAME["layer_norm" if options["centered"] else "rms_norm"]
    parameters = [weight, bias] if options["centered"] else [weight]
    arguments = (s, *(each if each is None else each.detach() for each in parameters), EPS)
    assert first_mismatch([results["y"]], oracle.expected_outputs(op, arguments)) is None
    assert torch.equal(results["s"], s) if options.get("keeps_sum", True) else not results["s"]
    if narrow := options.get("narrow"):
        assert torch.equal(results["narrow"], results["y"].to(narrow))

    grads = {name: grad.double() for name, grad in zip(used, grads, strict=True)}
    ds = grads.pop("s", torch.zeros(()))
    of_s, *others = oracle.expected_gradients(op, arguments, [sum(grads.values())])
    expected = dict(zip([each for each in parameters if each is not None], others, strict=True))
    for each, scale in ((x, 1), (branch, factor)):
        if each is not None:
            terms = of_s.terms._replace(size=(of_s.terms.size + ds.abs()) * scale)
            expected[each] = Expected((of_s.value + ds) * scale, each.dtype, terms)
    assert first_mismatch(list(got.values()), [expected[each] for each in got]) is None


PRE, POST = ("s", "narrow"), ("y", "narrow")
LAYER, RMS, PRIVATE = {"centered": True}, {"centered": False}, {"keeps_sum": False}
MIXED = (F32, BF16, F32, F32)


@pytest.mark.parametrize(
    "shape, dtypes, used, options",
    [
        ((2, 5, 768), MIXED, PRE, {**LAYER, "narrow": BF16}),
        ((9, 264), (F32, F16, F32, F32), POST, {**LAYER, **PRIVATE, "narrow": F16, "rate": 0.25}),
        ((5, 2048), (BF16, BF16, BF16, None), ("s", "y"), RMS),
        ((7, 256), (BF16, None, F32, None), ("s", "y"), RMS),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ((1100, 8), MIXED, ("s", "y", "narrow"), {**LAYER, "narrow": BF16, "rate": 0.5}),
                ((9, 1031), (F16, F16, F32, F16), ("s", "y"), {**LAYER, "rate": 0.1}),
                ((3, 8192), (F32, F32, F32, None), ("y",), {**RMS, **PRIVATE}),
                ((2, 40001), MIXED, ("s", "y"), {**LAYER, "rate": 0.1}),
                ((5, 96), (torch.float64,) * 4, ("s", "y"), {**LAYER, "rate": 0.5}),
                ((5, 96), (F32, None, None, F32), PRE, {**LAYER, "narrow": BF16}),
                ((5, 96), (BF16, None, BF16, None), ("y",), {**RMS, **PRIVATE, "saves_copy": True}),
                ((0, 96), MIXED, PRE, {**LAYER, "narrow": BF16}),
            ]
        ),
    ],
)
def test_results_and_gradients(device, shape, dtypes, used, options):
    check(leaves(shape, dtypes, device), used, **options)


@pytest.mark.parametrize(
    "frozen", [(2, 3), *(pytest.param(each, marks=FULL) for each in [(2,), (3,), (0, 1)])]
)
def test_frozen_tensors(device, frozen):
    tensors = leaves((9, 264), MIXED, device)
    for at in frozen:
        tensors[at].requires_grad_(False)
    check(tensors, PRE, 0.25, narrow=BF16, centered=True)


@FULL
def test_the_mask_does_not_depend_on_the_layout(device):
    x, branch, *parameters = leaves((3, 4, 96), MIXED, device)
    x = x.detach().permute(2, 1, 0).contiguous().permute(2, 1, 0).requires_grad_()
    check([x, branch, *parameters], ("s", "y"), 0.5, centered=True)


@FULL
def test_rms_norm_may_have_a_bias(device):
    x, _, weight, bias = leaves((5, 96), (F32, None, F32, F32), device)
    y = residual_norm(x, None, weight, bias, EPS, centered=False)[1]
    torch.testing.assert_close(y, torch.rms_norm(x, (96,), weight, EPS) + bias)
    torch.testing.assert_close(torch.autograd.grad(y, bias, x)[0], x.sum(0))


def test_draws_have_the_rate_and_are_independent(device):
    torch.manual_seed(0)
    first, second = (kept((200, 264), 0.25, device).float() for _ in range(2))
    for dims, count in (((0, 1), first.numel()), (0, 200), (1, 264)):
        assert (first.mean(dims) - 0.75).abs().max() < 4.5 * math.sqrt(0.25 * 0.75 / count)
    shifted = [first.roll(1, 0), *(first.roll(shift, 1) for shift in (1, 2, 3, 4, 8))]
    correlations = torch.corrcoef(torch.stack([first, second, *shifted]).flatten(1))[0, 1:]
    assert correlations.abs().max() < 4.5 / math.sqrt(first.numel())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_draws_the_same(device, use_reentrant):
    def block(*tensors):
        options = {**LAYER, **PRIVATE, "narrow": F16, "dropout_p": 0.25}
        _, y, y_narrow = residual_norm(*tensors, EPS, **options)
        return y * y_narrow

    def results(function):
        torch.manual_seed(0)
        tensors = leaves((9, 264), (F32, F16, F32, F32), device)
        (y := function(*tensors)).sum().backward()
        return y, *(each.grad for each in tensors)

    again = results(partial(checkpoint, block, use_reentrant=use_reentrant))
    assert all(map(torch.equal, again, results(block)))


def test_with_no_branch_the_sum_is_a_view_whose_gradient_joins_the_kernel(device):
    x, _, weight, _ = leaves((7, 256), (BF16, None, F32, None), device)
    s, y, _ = residual_norm(x, None, weight, None, EPS, centered=False)
    assert s.data_ptr() == x.data_ptr() and s.grad_fn is y.grad_fn


def test_a_saved_copy_lets_x_be_overwritten(device):
    x, _, weight, _ = leaves((7, 256), (BF16, None, F32, None), device)

    def gradient(add, saves_copy):
        h = x * 1
        y = residual_norm(h, None, weight, None, EPS, **RMS, **PRIVATE, saves_copy=saves_copy)[1]
        return torch.autograd.grad(add(h, y), x, x)[0]

    assert torch.equal(gradient(torch.Tensor.add_, True), gradient(torch.add, False))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(torch.Tensor.add_, False)


@FULL
@pytest.mark.parametrize("of_branch", [None, BF16])
def test_under_a_dispatch_mode(device, of_branch):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    tensors = leaves((9, 264), (F32, of_branch, F32, F32), device)
    with Watching():
        check(tensors, PRE, narrow=BF16, centered=True)


@pytest.mark.parametrize(
    "dtypes, options, message",
    [
        ((BF16, F32, F32, None), {}, "branch is float32 and x is bfloat16"),
        ((BF16, BF16, F32, None), {"narrow": F16}, "narrow is float16 and x is bfloat16"),
        ((F32, F32, BF16, None), {}, "the dtypes must match"),
        (MIXED, {"dropout_p": 2}, "dropout_p must be from 0 to 1, got 2"),
        (MIXED, {"saves_copy": True}, "saves_copy needs keeps_sum=False"),
        (MIXED, {"backend": "cpu"}, "no kernel for backend 'cpu'; it has cuda"),
    ],
)
def test_bad_arguments(dtypes, options, message):
    with pytest.raises(ok.OpkilnError, match=message):
        residual_norm(*leaves((2, 8), dtypes, "cpu"), EPS, centered=True, **options)


def test_the_branch_does_not_broadcast():
    with pytest.raises(ok.OpkilnError, match=r"one shape, got \(2, 8\) and \(8,\)"):
        residual_norm(torch.ones(2, 8), torch.ones(8), None, None, EPS, centered=True)


def test_it_is_not_listed():
    assert not [each for each in ok.kernels() if "residual_norm" in each.op]


@pytest.mark.parametrize("arch", [90, *(pytest.param(a, marks=FULL) for a in (75, 80, 120))])
@pytest.mark.parametrize(
    "width, dtype",
    [
        (768, F32),
        *(pytest.param(n, d, marks=FULL) for n in (2048, 4096, 8192) for d in (F32, BF16)),
    ],
)
def test_kernels_do_not_spill(arch, width, dtype):
    x, is_wide = torch.empty(8192, width, dtype=dtype, device="meta"), dtype == F32
    seed = torch.empty((), dtype=torch.int64, device="meta")
    tensors = (x, x.bfloat16(), x[0], x[0] if is_wide else None, seed)
    options = (is_wide, 0.1, BF16 if is_wide else None)
    for launch in launches(plans_of(module.WITH_SUM, (*tensors, EPS, *options), arch)):
        assert resources(compile_kernel(launch.source, arch))[1] == 0, launch.source.entry
