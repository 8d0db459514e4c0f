"""Losses, each of which is the mean of a value that is worked out for every element or row."""

from __future__ import annotations

from typing import Any

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem
from opkiln.workbench.judge.problems.pointwise import FULL

_MILD = ("normal", "small")
_CLIPPED = "min(r A, clamp(r, 1 - clip_eps, 1 + clip_eps) A), where r = exp(log_pi - log_pi_old)"


def _clipped(advantage: Tensor, log_ratio: Tensor, clip_eps: float) -> Tensor:
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_eps, 1 + clip_eps) * advantage)


def _margins(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    chosen_ref_logps: Tensor,
    rejected_ref_logps: Tensor,
    beta: float,
    **_: Any,
) -> Tensor:
    return beta * ((chosen_logps - rejected_logps) - (chosen_ref_logps - rejected_ref_logps))


def _dpo_terms(beta: float, B: int, **named: Any) -> Arguments:
    inputs = (x.abs().mean() for name, x in named.items() if name.endswith("logps"))
    return 1 + beta * sum(inputs), B


def _grpo_case(d: Draw, b: int, g: int, s: int) -> Arguments:
    # The rewards of a group are kept apart, since their spread is a divisor.
    rewards = d.uniform(0, 1, b, g).argsort() + d.uniform(0, 0.5, b, g) - g / 2
    logs = (d(b, g, s) / 2 for _ in range(3))
    return rewards, *logs, d.out(1), d.between(1, 3) / 8, d.between(1, 8) / 16, b, g, s


def _advantages(rewards: Tensor) -> Tensor:
    spread, mean = torch.std_mean(rewards, 1, correction=0, keepdim=True)
    return ((rewards - mean) / (spread + 1e-8))[..., None]


def _grpo(
    rewards: Tensor,
    log_pi: Tensor,
    log_pi_old: Tensor,
    log_ref: Tensor,
    clip_eps: float,
    beta: float,
) -> Tensor:
    gap = log_ref - log_pi
    gain = _clipped(_advantages(rewards), log_pi - log_pi_old, clip_eps)
    return (beta * (gap.exp() - gap - 1) - gain).mean()


def _grpo_terms(rewards: Tensor, log_pi: Tensor, log_pi_old: Tensor, log_ref: Tensor) -> Arguments:
    gain = (1 + _advantages(rewards).abs()) * (1 + (log_pi - log_pi_old).exp())
    return (gain + (log_ref - log_pi).exp()).mean(), log_pi.numel()


PROBLEMS = (
    Problem(
        name="mean-squared-error",
        declaration="const float* predictions, const float* targets, float* mse, int N",
        outputs="mse",
        statement="Write the mean of (predictions[i] - targets[i])^2 over N elements to mse[0].",
        make=lambda d, n: (d(n), d(n), d.out(1), n),
        sizes=sizes.LENGTHS,
        timed=[(50_000_000,)],
        reference=lambda predictions, targets: F.mse_loss(predictions, targets),
        terms=lambda mse, N: (mse, N),
    ),
    Problem(
        name="categorical-cross-entropy-loss",
        declaration="const float* logits, const int* true_labels, float* loss, int N, int C",
        outputs="loss",
        statement="logits is N x C, with values from -10 to 10, and each row has a label below C. "
        "Write to loss[0] the mean over the rows of log(sum(exp(row))) - row[label].",
        make=lambda d, n, c: (d(n, c), d.integers(0, c - 1, n), d.out(1), n, c),
        sizes=sizes.parse("1x2 2x3 5x4 3x33 17x32 33x65 4x257 3x1000 1025x10 257x513"),
        timed=[(10_000, 1000)],
        limit=10,
        reference=lambda logits, true_labels: F.cross_entropy(logits, true_labels.long()),
        terms=lambda logits, N, C: (1 + 2 * logits.abs().amax(1).mean(), N + C),
    ),
    Problem(
        name="ppo-clipped-surrogate-loss",
        declaration="const float* advantages, const float* log_pi, const float* log_pi_old, "
        "float* output, float clip_eps, int B, int S",
        statement="The inputs are B x S, and A is the advantage. Write to output[0] minus the mean "
        f"of {_CLIPPED}.",
        make=lambda d, b, s: (
            *(d.normal(b, s), d(b, s) / 2, d(b, s) / 2),
            *(d.out(1), d.between(1, 3) / 8, b, s),
        ),
        sizes=sizes.parse("1x1 1x2 2x3 5x3 3x33 8x16 17x15 4x257 3x1025 65x130 256x515"),
        timed=[(256, 16384)],
        data=_MILD,
        reference=lambda advantages, log_pi, log_pi_old, clip_eps: (
            -_clipped(advantages, log_pi - log_pi_old, clip_eps).mean()
        ),
        terms=lambda advantages, log_pi, log_pi_old, B, S: (
            (advantages.abs() * (1 + (log_pi - log_pi_old).exp())).mean(),
            B * S,
        ),
        tolerance=1e-4,
    ),
    Problem(
        name="dpo-sequence-loss",
        declaration="const float* chosen_logps, const float* rejected_logps, "
        "const float* chosen_ref_logps, const float* rejected_ref_logps, float* output, "
        "float beta, int B",
        statement="The inputs have B elements. Let z = beta ((chosen - rejected) - (chosen_ref - "
        "rejected_ref)). Write the mean of log(1 + exp(-z)) to output[0]; exp(-z) may overflow.",
        make=lambda d, b: (d(b), d(b), d(b), d(b), d.out(1), d.between(4, 8) / 8, b),
        sizes=sizes.FEW_LENGTHS,
        timed=[(65536,), FULL],
        reference=lambda **named: -F.logsigmoid(_margins(**named)).mean(),
        terms=_dpo_terms,
        tolerance=1e-4,
    ),
    Problem(
        name="grpo-surrogate-loss",
        declaration="const float* rewards, const float* log_pi, const float* log_pi_old, "
        "const float* log_ref, float* output, float clip_eps, float beta, int B, int G, int S",
        statement="rewards is B x G, and the other inputs are B x G x S. A is a reward less its "
        "row's mean, over (the row's standard deviation, dividing by G, + 1e-8). With "
        "k = log_ref - log_pi, write to output[0] the mean of beta (exp(k) - k - 1) - "
        f"{_CLIPPED}.",
        make=_grpo_case,
        sizes=sizes.parse(
            "1x2x1 1x3x2 2x2x5 3x5x17 2x32x3 5x7x33 2x4x257 33x3x9 2x3x1025 9x16x260"
        ),
        timed=[(64, 16, 4096)],
        data=_MILD,
        reference=_grpo,
        terms=_grpo_terms,
        tolerance=1e-4,
    ),
)
