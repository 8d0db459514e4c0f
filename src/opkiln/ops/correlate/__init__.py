"""correlate: the "1-D convolution" of kernel exercises. Both of its gradients are correlations."""

import math
from collections.abc import Iterator
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.backends.indexing import power_of_two_from
from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare

MOST_TAPS = 65536
_LARGEST_UNFOLDED = 2**26  # elements, which PyTorch's float64 convolution would write out


def correlate(
    signal: Tensor,
    kernel: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`y[..., i] = sum(signal[..., i : i + k] * kernel)` for a kernel of k = 1 to 65,536 taps.

    The kernel is not flipped and the signal is not padded. A NaN spoils only its own windows.
    """
    return call(CORRELATE, (signal, kernel), (), (), backend, variant, out)


def _check_dtypes(a: TensorInfo, b: TensorInfo) -> None:
    if a.dtype != b.dtype:
        raise OpkilnError(
            f"the dtypes must match, got {dtype_name(a.dtype)} and {dtype_name(b.dtype)}"
        )


def _infer(signal: TensorInfo, kernel: TensorInfo) -> TensorInfo:
    _check_dtypes(signal, kernel)
    if signal.rank == 0 or kernel.rank != 1:
        raise OpkilnError(
            f"signal must be (..., n) and kernel (k,), got {signal.shape} and {kernel.shape}"
        )
    n, k = signal.shape[-1], kernel.shape[0]
    if k < 1 or k > n or k > MOST_TAPS:
        raise OpkilnError(
            f"the kernel has {k} taps; it needs at least 1, and at most {MOST_TAPS} "
            f"and the signal's {n} samples"
        )
    return dense((*signal.shape[:-1], n - k + 1), signal.dtype)


def _infer_signal_grad(grad: TensorInfo, kernel: TensorInfo) -> TensorInfo:
    signal = dense((*grad.shape[:-1], grad.shape[-1] + kernel.numel - 1), grad.dtype)
    _infer(signal, kernel)
    return signal


def _infer_kernel_grad(grad: TensorInfo, signal: TensorInfo) -> TensorInfo:
    if grad.shape[:-1] != signal.shape[:-1]:
        raise OpkilnError(f"the batches of {grad.shape} and {signal.shape} differ")
    kernel = dense((max(0, signal.shape[-1] - grad.shape[-1] + 1),), grad.dtype)
    _infer(signal, kernel)
    return kernel


def _gradient(b: Backward) -> list[Tensor | None]:
    (grad,), (signal, kernel) = b.grads, b.saved
    return [
        b.run(SIGNAL_GRAD, grad, kernel) if b.needed[0] else None,
        b.run(KERNEL_GRAD, grad, signal) if b.needed[1] else None,
    ]


def _by_fft(fft: ModuleType, signal: Tensor, kernel: Tensor) -> Tensor:
    n = signal.shape[-1]
    size = power_of_two_from(n)
    spectrum = fft.rfft(signal, size) * fft.rfft(kernel, size).conj()
    return fft.irfft(spectrum, size)[..., : n - len(kernel) + 1]


def _reference(signal: Tensor, kernel: Tensor) -> Tensor:
    *batch, n = signal.shape
    k = len(kernel)
    outputs = n - k + 1
    if signal.dtype != torch.float64 or signal.numel() * k <= _LARGEST_UNFOLDED:
        rows = signal.reshape(math.prod(batch), 1, n)
        return F.conv1d(rows, kernel[None, None]).view(*batch, outputs)
    if signal.isfinite().all() and kernel.isfinite().all():
        # Only workloads are this large, and on their even data a float64 FFT is a sound oracle.
        return _by_fft(torch.fft, signal, kernel)
    # An FFT would spread a NaN over its whole row.
    bands = signal.unfold(-1, k, 1).split(max(1, _LARGEST_UNFOLDED // (math.prod(batch) * k)), -2)
    return torch.cat([band @ kernel for band in bands], -1)


def _gradient_terms(g: Tensor, signal: Tensor, kernel: Tensor) -> list[Terms]:
    inputs = [x.abs().requires_grad_() for x in (signal, kernel)]
    with torch.enable_grad():
        sizes = torch.autograd.grad(_reference(*inputs), inputs, g.abs())
    return [Terms(sizes[0], len(kernel)), Terms(sizes[1], g.numel())]


def _cost(backward: bool, signal: Tensor, kernel: Tensor) -> tuple[int, int]:
    """An FFT needs about 200 flops for each sample, where the direct sum needs 2 for each tap."""
    return (2 + backward) * signal.nbytes, (1 + backward) * min(
        2 * len(kernel), 200
    ) * signal.numel()


def _cases(samples: Samples) -> Iterator[Case]:
    for shape, k in [((0, 9), 3), ((1,), 1), ((3, 1700), 5), ((2, 2, 90), 90), ((5000,), 301)]:
        yield Case(f"shape {shape}, {k} taps", (samples.random(*shape), samples.random(k)))
    yield Case("more taps than an FFT holds", (samples.random(7000), samples.random(4501)))
    for label, signal in samples.layouts(3, 200):
        yield Case(label, (signal, samples.random(26)[::2]))
    taps = samples.random(203)
    spoiled, quiet, sparse = samples.random(3, 6000)
    spoiled[17], spoiled[3000] = math.nan, math.inf
    quiet[2000:4000] *= 1e-4 if samples.dtype == torch.float16 else 1e-8
    sparse[torch.arange(6000) % 150 > 0] = 0
    yield Case("NaN and infinity", (spoiled, taps))
    wild = taps.clone()
    wild[90] = math.inf
    yield Case("an infinite tap", (samples.random(600), wild))
    if samples.dtype == torch.float32:
        yield Case("a subnormal signal", (samples.random(5000) * 1e-42, taps * 1e30))
        yield Case("subnormal taps", (samples.random(5000) * 1e30, taps * 1e-42))
    yield Case("a quiet stretch", (quiet, taps))
    yield Case("loud samples under silent taps", (sparse, taps * (torch.arange(203) < 9).to(taps)))


def _with_taps(samples: Samples, shape: Shape) -> tuple[Tensor, Tensor]:
    return samples.random(*shape), samples.random(min(2047, shape[-1]))


CORRELATE = declare(
    Operator(
        "correlate",
        "(Tensor signal, Tensor kernel) -> Tensor",
        _infer,
        reference=_reference,
        terms=lambda signal, kernel: Terms(_reference(signal.abs(), kernel.abs()), len(kernel)),
        gradient=Gradient(_gradient, saves=("signal", "kernel"), terms=_gradient_terms),
        cost=_cost,
        cases=_cases,
        workloads=tuple(
            Workload(device, (length,), torch.float32, _with_taps, "2047 taps")
            for device, length in (("cuda", 1_500_000), ("cpu", 1_500_000), ("bang", 30_000))
        ),
        peers={"torch.fft": _by_fft},
        batching=Batching(shared=("kernel",)),
        autocast="lower",
        autocast_as="conv1d",
    ),
    __name__,
)
SIGNAL_GRAD: Operator = declare(
    Operator(
        "correlate_grad.signal",
        "(Tensor grad, Tensor kernel) -> Tensor",
        _infer_signal_grad,
        batching=Batching(shared=("kernel",)),
    ),
    __name__,
)
KERNEL_GRAD: Operator = declare(
    Operator("correlate_grad.kernel", "(Tensor grad, Tensor signal) -> Tensor", _infer_kernel_grad),
    __name__,
)
