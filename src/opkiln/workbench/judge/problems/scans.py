"""Prefix sums and recurrences."""

from __future__ import annotations

from typing import Any

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, call, from_operator
from opkiln.workbench.judge.problems.pointwise import FULL, UNARY, unary

_SEQUENCES = sizes.parse("1x1 1x2 2x3 3x5 2x32 5x33 33x17 3x257 2x1025 256x9 3x4099 2x33001")


def _recurrence(a: Tensor, x: Tensor) -> Tensor:
    """Solve h[t] = a[t] h[t - 1] + x[t] along each row, doubling the reach at every step."""
    for step in range((x.shape[1] - 1).bit_length()):
        earlier_a, earlier_x = (F.pad(each[:, : -(1 << step)], (1 << step, 0)) for each in (a, x))
        a, x = a * earlier_a, x + a * earlier_x
    return x


def _recurrence_case(d: Draw, b: int, n: int) -> Arguments:
    a = d.uniform(0, 1, b, n)
    a[1:2] = 1  # In this row nothing fades, so a carry that is lost between blocks shows.
    a[2:3, ::3] = 0
    return a, d(b, n), d.out(b, n), b, n


def _advantages(
    rewards: Tensor, values: Tensor, gamma: float, lam: float, sign: int = -1
) -> Tensor:
    errors = rewards + gamma * F.pad(values[:, 1:], (0, 1)) + sign * values
    return _recurrence(torch.full_like(errors, gamma * lam), errors.flip(1)).flip(1)


def _gae_case(d: Draw, b: int, n: int) -> Arguments:
    rates = {3: (0.75, 0.0), 17: (0.0, 0.5), 1025: (1.0, 1.0), 4099: (1.0, 1 - 2**-10)}
    return d(b, n), d(b, n), d.out(b, n), *rates.get(n, (0.984375, 0.9375)), b, n


def _segments(d: Draw, n: int) -> Arguments:
    # Some long cases have segments that span many blocks.
    flags = d.chance(0.3 if n < 64 else 1 / 5000 if n % 4 == 3 else 1 / 256, n).int()
    flags[0] = 1
    return d(n), flags, d.out(n), n


def _segmented(values: Tensor, flags: Tensor) -> Tensor:
    before = F.pad(values[:-1].cumsum(0, dtype=torch.float64), (1, 0))
    return (before - before[flags.bool()][flags.cumsum(0) - 1]).to(values.dtype)


def _compacted(A: Tensor, N: int) -> Tensor:
    kept = A[A > 0]
    return F.pad(kept, (0, N - len(kept)))


def _ssm_case(d: Draw, b: int, n: int, width: int, state: int) -> Arguments:
    steps, rates = d.uniform(0.01, 1, b, n, width), d.uniform(-1, -0.01, width, state)
    others = d.normal(b, n, state), d.normal(b, n, state), d.uniform(0, 1, width)
    return d(b, n, width), steps, rates, *others, d.out(b, n, width), b, n, width, state


def _ssm(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, skip: Tensor) -> Tensor:
    h, y = torch.zeros_like(A), skip * u
    for t in range(u.shape[1]):
        step = delta[:, t, :, None]
        h = (step * A).exp() * h + step * u[:, t, :, None] * B[:, t, None]
        y[:, t] += (h * C[:, t, None]).sum(2)
    return y


def _ssm_terms(seq_len: int, d_state: int, **named: Any) -> Arguments:
    magnitudes = {name: named[name].abs() for name in ("u", "B", "C")}
    return call(_ssm, named | magnitudes), seq_len + d_state


PROBLEMS = (
    from_operator(
        "cumsum",
        lambda input: (input, 0),
        name="prefix-sum",
        declaration=UNARY,
        statement="Write input[0] + ... + input[i] to output[i], for N elements.",
        make=unary,
        sizes=sizes.LENGTHS,
        timed=[(250_000,), FULL],
        probe=(2**18,),
        whole_numbers=True,
        tolerance=1e-2,
        mistakes={
            "the scan is exclusive; each sum includes its own element": (
                lambda input: input.cumsum(0) - input
            )
        },
    ),
    Problem(
        name="segmented-prefix-sum",
        aliases="segmented-exclusive-prefix-sum",
        declaration="const float* values, const int* flags, float* output, int N",
        statement="A segment starts wherever flags is 1, as it is at 0. Write to output[i] the sum "
        "of the values before i in its segment, which is 0 at a start.",
        make=_segments,
        sizes=sizes.LENGTHS,
        timed=[(50_000_000,)],
        limit=100,
        whole_numbers=True,
        reference=_segmented,
        # A solution may subtract each value from an inclusive sum.
        terms=lambda values, flags, N: (_segmented(values.abs(), flags) + values.abs(), N),
        tolerance=1e-3,
        mistakes={
            "the scan is inclusive; each sum leaves out its own element": (
                lambda values, flags: _segmented(values, flags) + values
            )
        },
    ),
    Problem(
        name="stream-compaction",
        declaration="const float* A, int N, float* out",
        outputs="out",
        statement="Write the elements of A that are above 0 to the start of out, in their order. "
        "out has N elements and starts as zeros, and the rest of it stays so.",
        make=lambda d, n: (d(n) * d.chance(0.9, n), n, d.out(n)),
        sizes=sizes.LENGTHS,
        timed=[(50_000_000,)],
        data=("normal", "small", "negative"),
        in_place=True,
        reference=_compacted,
        tolerance=0,
    ),
    Problem(
        name="linear-recurrence",
        declaration="const float* a, const float* x, float* h, int B, int L",
        outputs="h",
        statement="All three are B x L, and a is from 0 to 1, both included. Along each row, write "
        "h[0] = x[0] and h[t] = a[t] h[t - 1] + x[t].",
        make=_recurrence_case,
        sizes=_SEQUENCES,
        timed=[(64, 16384)],
        reference=_recurrence,
        length=lambda L: L,
    ),
    Problem(
        name="gae-reverse-scan",
        aliases="parallel-reverse-scan-gae",
        declaration="const float* rewards, const float* values, float* advantages, float gamma, "
        "float lam, int B, int S",
        outputs="advantages",
        statement="All three are B x S. From the end of each row, write advantages[t] = "
        "rewards[t] + gamma values[t + 1] - values[t] + gamma lam advantages[t + 1]. Past the "
        "end, both are 0.",
        make=_gae_case,
        sizes=_SEQUENCES,
        timed=[(64, 4096)],
        reference=_advantages,
        terms=lambda rewards, values, gamma, lam, S: (
            _advantages(rewards.abs(), values.abs(), gamma, lam, 1),
            S,
        ),
        tolerance=1e-3,
    ),
    Problem(
        name="ssm-selective-scan",
        declaration="const float* u, const float* delta, const float* A, const float* B, "
        "const float* C, const float* skip, float* y, int batch, int seq_len, int d_model, "
        "int d_state",
        outputs="y",
        statement="u, delta and y are batch x seq_len x d_model, A is d_model x d_state, and B and "
        "C are batch x seq_len x d_state, with d_state at most 64. From h = 0, each step t sets "
        "h[d, n] = exp(delta[t, d] A[d, n]) h[d, n] + delta[t, d] B[t, n] u[t, d]. Then y[t, d] is "
        "the sum over n of C[t, n] h[d, n], plus skip[d] u[t, d].",
        make=_ssm_case,
        sizes=sizes.parse(
            "1x1x1x1 1x2x1x2 2x3x2x3 2x5x7x4 3x17x33x16 1x9x5x64 2x4x260x5 2x260x9x8"
        ),
        timed=[(4, 4096, 512, 16)],
        data=("normal", "small", "negative"),
        limit=10,
        reference=_ssm,
        terms=_ssm_terms,
        tolerance=1e-3,
        work=lambda u, d_state: 3 * u.numel() * d_state,
    ),
)
