"""Sorting, selection and sampling. Where rounding could change a choice, the data has a margin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Named, Problem

_SIGNED = ("normal", "negative")
_KNOWN_ODDS = (0.02, 0.2, 0.65, 0.1, 0.03)  # A p of 0.9 keeps the three largest.
_DRAWS, _SEEDS = 72, 64


def _with_ties(d: Draw, n: int) -> Tensor:
    x = d(n)
    x[3::4] = x[: n // 4].clone()
    return x


def _gating_case(d: Draw, m: int, experts: int, k: int) -> Arguments:
    logits = d.uniform(0, 1, m, experts).argsort() + d.uniform(0, 0.5, m, experts)
    logits = logits * (8 / experts) - (20 if d.data == "negative" else 4)
    return logits, d.out(m, k), d.out(m, k, dtype=torch.int32), m, experts, k


def _gates(logits: Tensor, k: int) -> Arguments:
    best, experts = logits.topk(k)
    return best.softmax(1), experts


def _top_p_case(d: Draw, vocabulary: int, draw: int) -> Arguments:
    """With a `draw` above 0 the distribution is always the same, and only the seed changes."""
    if draw:
        logits, p = torch.tensor(_KNOWN_ODDS).log(), 0.9
        seed = (draw % _SEEDS + 1) ** 5 * 2654435761 % (2**31 - 1)
    else:
        logits, p, seed = 3 * d(vocabulary), d.between(1, 9) / 10, d.between(0, 2**30)
    given = torch.tensor([p]), torch.tensor([seed], dtype=torch.int32)
    return logits, *given, d.out(1, dtype=torch.int32), vocabulary


def _nucleus(logits: Tensor, p: Tensor) -> Tensor:
    """Return the probabilities of the tokens that may be kept, allowing for rounding."""
    odds, order = logits.softmax(0).sort(descending=True)
    return torch.zeros_like(odds).scatter(0, order, odds * (odds.cumsum(0) - odds < p + 1e-3))


def _kept_token(got: Tensor, logits: Tensor, p: Tensor) -> Tensor:
    is_kept = 0 <= int(got) < len(logits) and _nucleus(logits, p)[int(got)] > 0
    return got if is_kept else logits.argmax()


def _unfair_draws(calls: Sequence[Named]) -> str | None:
    tokens: dict[int, int] = {}
    for call in calls:
        seed, token = int(call["seed"]), int(call["sampled_token"])
        if call["vocab_size"] == len(_KNOWN_ODDS) and tokens.setdefault(seed, token) != token:
            return f"the seed {seed} gave token {tokens[seed]}, and then token {token}"
    counts = Counter(tokens.values())
    for token in (2, 1, 3):
        share = _KNOWN_ODDS[token] / 0.95
        mean = len(tokens) * share
        if abs(counts[token] - mean) > 4.5 * (mean * (1 - share)) ** 0.5:
            return (
                f"a token of probability {share:.2f} was drawn for {counts[token]} of "
                f"{len(tokens)} seeds"
            )
    return None


def _speculation_case(d: Draw, b: int, t: int, v: int) -> Arguments:
    """Probabilities are multiples of 1/64 and samples odd multiples of 1/256, so none is a tie."""
    drawn = d.integers(0, v - 1, b, t, 8).long().repeat(1, 1, 8)
    changed = torch.where(d.chance(0.25, b, t, 64), d.integers(0, v - 1, b, t, 64), drawn)
    draft, target = (
        d.out(b, t, v).scatter_add(2, x, d.out(b, t, 64) + 1 / 64) for x in (drawn, changed)
    )
    samples = (2 * d.integers(0, 127, b, t + 1) + 1) / 256
    return drawn[..., 0].int(), draft, target, samples, d.out(b, t + 1, dtype=torch.int32), b, t, v


def _verified(
    draft_tokens: Tensor, draft_probs: Tensor, target_probs: Tensor, uniform_samples: Tensor, T: int
) -> Tensor:
    p, q = (
        x.gather(2, draft_tokens.long()[..., None])[..., 0] for x in (draft_probs, target_probs)
    )
    kept = (uniform_samples[:, :T] < q / p).cumprod(1).sum(1, keepdim=True)
    row = torch.arange(len(kept)), kept[:, 0].clamp(max=T - 1)
    sums = (target_probs[row] - draft_probs[row] * (kept < T)).relu().cumsum(1)
    drawn = (sums < uniform_samples[:, T:] * sums[:, -1:]).sum(1, keepdim=True)
    places = torch.arange(T + 1)
    return F.pad(draft_tokens, (0, 1)) * (places < kept) + drawn * (places == kept)


PROBLEMS = (
    Problem(
        name="sorting",
        declaration="float* data, int N",
        outputs="data",
        statement="Sort the N elements in place, smallest first.",
        make=lambda d, n: (_with_ties(d, n), n),
        sizes=sizes.FEW_LENGTHS,
        timed=[(1_000_000,)],
        data=_SIGNED,
        in_place=True,
        reference=lambda data: data.sort().values,
    ),
    Problem(
        name="radix-sort",
        declaration="const unsigned int* input, unsigned int* output, int N",
        statement="Write the N inputs in order, smallest first. They may be any 32-bit values.",
        make=lambda d, n: (_with_ties(d, n).view(torch.uint32), d.out(n, dtype=torch.uint32), n),
        sizes=sizes.FEW_LENGTHS,
        timed=[(50_000_000,)],
        dtype_name="int32",
        reference=lambda input: input.long().sort().values,
        work=lambda N: 8 * N,
    ),
    Problem(
        name="parallel-merge",
        declaration="const float* A, const float* B, float* C, int M, int N",
        outputs="C",
        statement="A has M elements and B has N, each smallest first, and some are equal. Write "
        "all M + N to C, smallest first.",
        make=lambda d, m, n: (
            *(x.sort().values for x in _with_ties(d, m + n).split([m, n])),
            *(d.out(m + n), m, n),
        ),
        sizes=[*sizes.RECTANGLES, (4099, 33001)],
        timed=[(25_000_000, 25_000_000)],
        data=_SIGNED,
        reference=lambda A, B: torch.cat([A, B]).sort().values,
        tolerance=0,
        work=lambda M, N: 8 * (M + N),
    ),
    Problem(
        name="top-k-selection",
        declaration="const float* input, float* output, int N, int k",
        statement="Write the k largest of the N inputs, largest first. Equal values all count.",
        make=lambda d, n, k: (_with_ties(d, n), d.out(k), n, k),
        sizes=sizes.parse(
            "1x1 2x1 3x2 5x5 17x4 33x32 64x9 257x100 1025x3 1500x1100 4099x65 33001x50"
        ),
        timed=[(50_000_000, 100)],
        data=_SIGNED,
        reference=lambda input, k: input.topk(k).values,
    ),
    Problem(
        name="moe-topk-gating",
        aliases="moe-top-k-gating",
        declaration="const float* logits, float* topk_weights, int* topk_indices, int M, int E, "
        "int k",
        outputs="topk_weights topk_indices",
        statement="logits is M x E, with E at most 256 and no ties, and the outputs are M x k. For "
        "each row's k largest logits, largest first, write their columns and the softmax of "
        "those k alone.",
        make=_gating_case,
        sizes=sizes.parse("1x1x1 1x2x1 2x3x2 3x4x4 5x8x2 17x33x5 4x256x8 3x70x70 1025x16x3"),
        timed=[(1024, 64, 2)],
        data=_SIGNED,
        reference=_gates,
        terms=lambda topk_weights, k: (4 * topk_weights, k),
    ),
    Problem(
        name="top-p-sampling",
        declaration="const float* logits, const float* p, const int* seed, int* sampled_token, "
        "int vocab_size",
        outputs="sampled_token",
        statement="p, seed and sampled_token each hold one element. Take the softmax of the "
        "logits, and keep the fewest of the likeliest tokens whose probabilities add up to p. "
        "Draw one of them in proportion to its probability, and write its index. Any generator "
        "will do, if one seed always gives one token.",
        make=_top_p_case,
        sizes=[
            *sizes.parse("3x0 4x0 17x0 33x0 257x0"),
            *((len(_KNOWN_ODDS), draw + 1) for draw in range(_DRAWS)),
            *sizes.parse("1025x0 4099x0"),
        ],
        timed=[(50_000, 0)],
        data=("normal",),
        reference=lambda logits, p: torch.multinomial(_nucleus(logits, p), 1),
        nearest=_kept_token,
        across=_unfair_draws,
    ),
    Problem(
        name="speculative-decoding-verification",
        declaration="const int* draft_tokens, const float* draft_probs, const float* target_probs, "
        "const float* uniform_samples, int* output_tokens, int B, int T, int V",
        outputs="output_tokens",
        statement="draft_tokens is B x T, the probabilities p (draft) and q (target) are B x T x "
        "V, and the last two are B x (T + 1). In each row, copy token t at place i while "
        "uniform_samples[i] < q[i, t] / p[i, t]. At the first that fails, write a draw from "
        "max(q[i] - p[i], 0), scaled to sum to 1, and then zeros. If none fails, write at T a "
        "draw from q[T - 1]. A draw is the first index whose running sum reaches "
        "uniform_samples[T].",
        make=_speculation_case,
        sizes=sizes.parse(
            "1x1x2 2x1x3 3x2x5 8x3x17 16x4x33 9x16x64 33x5x257 12x3x1031 256x2x9 6x4x9001"
        ),
        timed=[(64, 8, 32768)],
        data=("normal",),
        reference=_verified,
        reads_all=False,
    ),
)
