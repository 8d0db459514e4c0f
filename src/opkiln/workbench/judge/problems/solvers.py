"""Fourier transforms and fitting. An error in one step spreads, so the bounds follow a norm."""

from __future__ import annotations

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem

_PAIRS = "complex numbers, each a real part and then an imaginary one"
_FITTED = "const float* X, const float* y, float* beta, int n_samples, int n_features"
_RIDGE = 1e-6


def _signal(d: Draw, *shape: int) -> Arguments:
    return d(*shape, 2), d.out(*shape, 2), *shape


def _spectrum(signal: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.fftn(torch.view_as_complex(signal)))


def _spectrum_terms(signal: Tensor, spectrum: Tensor) -> Arguments:
    return 4 * signal.norm() + spectrum.abs(), sum(signal.shape[:-1])


def _samples(d: Draw, n: int, features: int) -> Tensor:
    """Draw samples whose features are far from dependent."""
    return d.normal(n, features) + 4 * features**0.5 * torch.eye(n, features)


def _least_squares_terms(X: Tensor, y: Tensor, beta: Tensor) -> Arguments:
    singular = torch.linalg.svdvals(X)
    scale = beta.abs().max() + y.norm() / singular[0]
    return (singular[0] / singular[-1]) ** 2 * scale, sum(X.shape)


def _classes(d: Draw, n: int, features: int) -> Arguments:
    x = _samples(d, n, features) / features**0.5
    y = d.uniform(0, 1, n) < (x @ d.normal(features)).sigmoid()
    # Each of the first samples has a twin in the other class, so no plane separates the two.
    x[features : 2 * features], y[features : 2 * features] = x[:features] / 2, ~y[:features]
    return x, y.float(), d.out(features), n, features


def _newton(X: Tensor, y: Tensor, n_features: int) -> Tensor:
    beta = X.new_zeros(n_features)
    for _ in range(20):
        p = (X @ beta).sigmoid()
        hessian = X.T @ (X * (p * (1 - p))[:, None]) + _RIDGE * torch.eye(n_features)
        beta = beta - torch.linalg.solve(hessian, X.T @ (p - y) + _RIDGE * beta)
    return beta


PROBLEMS = (
    Problem(
        name="fast-fourier-transform",
        aliases="fft",
        declaration="const float* signal, float* spectrum, int N",
        outputs="spectrum",
        statement=f"Both hold N {_PAIRS}. Write to spectrum[k] the sum over n of "
        "signal[n] exp(-2 pi i k n / N). N need not be a power of two.",
        make=_signal,
        sizes=sizes.parse("1 2 3 4 5 8 12 16 17 64 100 256 257 1000 1024 4096"),
        timed=[(262_144,)],
        data=("normal", "small"),
        flat=True,
        reference=_spectrum,
        terms=_spectrum_terms,
        tolerance=1e-3,
    ),
    Problem(
        name="2d-fft",
        declaration="const float* signal, float* spectrum, int M, int N",
        outputs="spectrum",
        statement=f"Both hold M x N {_PAIRS}. Write to spectrum[j, k] the sum of "
        "signal[m, n] exp(-2 pi i (j m / M + k n / N)). The sides need not be powers of two.",
        make=_signal,
        sizes=sizes.parse("1x1 1x2 2x2 2x3 5x4 8x16 17x12 32x32 3x100 257x2 64x128"),
        timed=[(2048, 2048)],
        data=("normal", "small"),
        flat=True,
        reference=_spectrum,
        terms=_spectrum_terms,
        tolerance=1e-2,
    ),
    Problem(
        name="ordinary-least-squares",
        declaration=_FITTED,
        outputs="beta",
        statement="X is n_samples x n_features, and its columns are independent. Write the beta "
        "for which the sum of the squares of X beta - y is least.",
        make=lambda d, n, features: (_samples(d, n, features), d(n), d.out(features), n, features),
        sizes=sizes.parse("1x1 3x1 2x2 5x3 17x4 16x16 40x9 70x33 1025x5 130x65"),
        timed=[(32, 32), (100_000, 256)],
        data=("normal", "large"),
        reference=lambda X, y: torch.linalg.solve(X.T @ X, X.T @ y),
        terms=_least_squares_terms,
        tolerance=1e-2,
        work=lambda n_samples, n_features: n_samples * n_features**2 // 2,
    ),
    Problem(
        name="logistic-regression",
        declaration=_FITTED,
        outputs="beta",
        statement="X is n_samples x n_features, and each y is 0 or 1. Write the beta under which "
        "the labels are likeliest, if a 1 has the probability sigmoid(X beta). The classes "
        "overlap. Each element may be out by 0.2% of the largest.",
        make=_classes,
        sizes=sizes.parse("4x1 9x2 20x3 33x4 64x8 257x5 1025x3 300x33"),
        timed=[(16, 8), (100_000, 256)],
        data=("normal",),
        reference=_newton,
        terms=lambda beta: (0.0, 1, 1e-3 * beta.abs().max() / torch.finfo(torch.float32).eps),
        tolerance=1e-2,
    ),
)
