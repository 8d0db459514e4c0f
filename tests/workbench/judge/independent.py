"""A float32 NumPy solution of every problem, written apart from its reference.

Each takes solve's arguments, and writes its outputs. With `slip`, it makes one likely mistake.
"""

import collections
import heapq
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

f32 = np.float32
SOLUTIONS = {}
erf = np.vectorize(math.erf, otypes=[f32])


def solves(*names):
    return lambda function: SOLUTIONS.update(dict.fromkeys(names, function)) or function


def returns(name, position, function):
    """Add a solution from a function that returns the argument at `position`."""

    def solve(slip, *arguments):
        output = arguments[position]
        output[...] = np.reshape(function(slip, *arguments), output.shape)

    for each in name.split():
        SOLUTIONS[each] = solve


def total(x, axis=None):
    """Add one term after another, as a plain loop does."""
    return np.take(np.cumsum(x, axis, dtype=f32), -1, axis)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softplus(x, slip):
    return np.log1p(np.exp(x)) if slip else np.logaddexp(0, x)


def softmax(x):
    largest = x.max(-1, keepdims=True)
    return np.exp(x - (largest + np.log(np.exp(x - largest).sum(-1, keepdims=True))))


def standardized(x, axis, eps, slip=False):
    mean = x.mean(axis, keepdims=True)
    variance = np.maximum((x * x).mean(axis, keepdims=True) - mean * mean, 0)
    return (x - mean) / (np.sqrt(variance) + eps if slip else np.sqrt(variance + eps))


def by_rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def attend(q, k, v, keys=lambda i: slice(None), bias=lambda i: 0, scale=None):
    scale = scale or q.shape[1] ** -0.5
    return np.stack(
        [softmax(k[keys(i)] @ x * scale + bias(i)) @ v[keys(i)] for i, x in enumerate(q)]
    )


def by_heads(q, k, v, size, group=1, **options):
    columns = [slice(first, first + size) for first in range(0, q.shape[1], size)]
    shared = [columns[at // group] for at in range(len(columns))]
    return np.hstack(
        [attend(q[:, a], k[:, b], v[:, b], **options) for a, b in zip(columns, shared, strict=True)]
    )


def slide(x, kernel):
    return np.tensordot(windows(x, kernel.shape), kernel, kernel.ndim)


def wide(x):
    return x.astype(f32)


def clipped(advantage, log_ratio, eps, slip):
    ratio = np.exp(log_ratio)
    held = np.where(advantage > 0, np.minimum(ratio, 1 + eps), np.maximum(ratio, 1 - eps))
    return advantage * (np.clip(ratio, 1 - eps, 1 + eps) if slip else held)


def dft(x, axis, sign):
    n = x.shape[axis]
    if n % 2:
        turns = (np.outer(range(n), range(n)) % n / n).astype(f32)
        return np.moveaxis(np.tensordot(np.exp(sign * 2j * np.pi * turns), x, (1, axis)), 0, axis)
    even, odd = (
        np.moveaxis(dft(x.take(range(k, n, 2), axis), axis, sign), axis, -1) for k in (0, 1)
    )
    odd = odd * np.exp(sign * 2j * np.pi * np.arange(n // 2, dtype=f32) / n)
    return np.moveaxis(np.concatenate([even + odd, even - odd], -1), -1, axis)


def transform(slip, signal, *_):
    x = signal.view(np.complex64)[..., 0]
    for axis in range(x.ndim):
        x = dft(x, axis, 1 if slip else -1)
    return np.stack([x.real, x.imag], -1)


def box(slip, x, _, *numbers):
    ends = numbers[x.ndim :]
    return x[np.ix_(*map(range, ends[::2], [end + 1 - slip for end in ends[1::2]]))].sum()


def hashed(slip, x, _, n, rounds):
    x = x.view(np.uint32)
    for _ in range(rounds):
        data, x = x.view(np.uint8).reshape(n, 4), np.full(n, 2166136261, np.uint32)
        for byte in data.T[:: -1 if slip else 1]:
            x = (x ^ byte) * np.uint32(16777619)
    return x


def pooled(slip, x, _, n, c, h, w, size, stride, pad):
    x = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 2, constant_values=0 if slip else -np.inf)
    return windows(x, (size, size), (2, 3))[:, :, ::stride, ::stride].max((4, 5))


def quantized(slip, a, b, _, m, n, k, scale_a, scale_b, scale_c, zero_a, zero_b, zero_c):
    x = wide((a.astype(int) - zero_a) @ (b.astype(int) - zero_b)) * scale_a * scale_b / scale_c
    return np.clip((np.trunc if slip else np.rint)(x) + zero_c, -128, 127)


def unpacked(slip, x, packed, scales, _, m, n, k, group):
    at = np.arange(k)
    nibbles = packed[:, at // 2] >> (4 * ((at + 1 + slip) % 2)) & 15
    return wide(x) @ wide((nibbles - 8).astype(np.float16) * scales[:, at // group]).T


def grouped(slip, x, gamma, beta, _, n, c, h, w, g, eps):
    y = standardized(x.reshape(n, g, c // g, h * w), (2, 3), eps, slip).reshape(n, c, -1)
    return y * gamma[:, None] + beta[:, None]


def grpo(slip, rewards, new, old, reference, _, eps, beta, *sizes):
    spread = rewards.std(1, keepdims=True, ddof=int(slip)) + 1e-8
    advantage = ((rewards - rewards.mean(1, keepdims=True)) / spread)[..., None]
    penalty = np.expm1(reference - new) - (reference - new)
    return -total(clipped(advantage, new - old, eps, False) - beta * penalty) / new.size


def powered(slip, x, _, n, p):
    result = x
    for _ in range(p - 1):
        result = result @ (x.T if slip else x)
    return result


returns("vector-add matrix-add", 2, lambda slip, a, b, *_: a - b if slip else a + b)
returns("matrix-copy", 1, lambda slip, a, *_: a.T if slip else a)
returns("color-inversion", 0, lambda slip, x, *_: x.reshape(-1, 4) ^ [255, 255, 255, 255 * slip])
returns(
    "rgb-to-grayscale",
    1,
    lambda slip, x, *_: (0.2989 if slip else 0.299) * x[::3] + 0.587 * x[1::3] + 0.114 * x[2::3],
)
returns("relu", 1, lambda slip, x, *_: np.where(x > 0.01 * slip, x, 0))
returns("leaky-relu", 1, lambda slip, x, *_: np.maximum(x, x * (0.1 if slip else 0.01)))
returns("sigmoid", 1, lambda slip, x, *_: np.exp(x) / (1 + np.exp(x)) if slip else sigmoid(x))
returns("silu", 1, lambda slip, x, *_: x * sigmoid(x * (1.702 if slip else 1)))
returns("value-clipping", 1, lambda slip, x, _, lo, hi, n: np.clip(x, -hi if slip else lo, hi))
returns(
    "swiglu", 1, lambda slip, x, y, n: x[: n // 2] * sigmoid(x[: n // 2] * (not slip)) * x[n // 2 :]
)
returns(
    "geglu",
    1,
    lambda slip, x, y, n: x[: n // 2] * (b := x[n // 2 :]) * (1 + erf(b / (2 - slip) ** 0.5)) / 2,
)
returns("reverse-array", 0, lambda slip, x, n: np.roll(x[::-1], int(slip)))
returns("interleave", 2, lambda slip, a, b, *_: np.column_stack([b, a] if slip else [a, b]))
returns("transpose", 1, lambda slip, x, *_: x if slip else x.T)
returns("rainbow-table", 1, hashed)
returns(
    "rope-embedding",
    3,
    lambda slip, q, cos, sin, y, m, d: (
        q * cos + np.roll(q, d // 2, 1) * sin * np.repeat([f32(2 * slip - 1), f32(1)], d // 2)
    ),
)
returns(
    "weight-dequantization",
    2,
    lambda slip, x, s, y, m, n, t: (
        x * np.kron(s[::-1] if slip else s, np.ones((t, t), f32))[:m, :n]
    ),
)

returns("reduction", 1, lambda slip, x, y, n: total(x[: 8192 if slip else n]))
returns(
    "dot-product fp16-dot-product",
    2,
    lambda slip, a, b, y, n: total((wide(a) * wide(b))[: 8192 if slip else n]),
)
returns("monte-carlo-integration", 1, lambda slip, x, y, a, b, n: total(x) * (b - a) / (n + slip))
returns(
    "count-array-element count-2d-array-element count-3d-array-element",
    1,
    lambda slip, x, *rest: x.ravel().tolist()[: x.size - slip].count(rest[-1]),
)
returns("subarray-sum 2d-subarray-sum 3d-subarray-sum", 1, box)
returns(
    "max-subarray-sum",
    1,
    lambda slip, x, y, n, w: windows(x, w).sum(1).max(initial=0 if slip else -(2**31)),
)
returns(
    "histogramming",
    1,
    lambda slip, x, y, n, bins: np.histogram(x % (256 if slip else bins), bins, (0, bins))[0],
)

returns("mean-squared-error", 2, lambda slip, a, b, y, n: total((a - b) ** 2) / (n + slip))
returns(
    "categorical-cross-entropy-loss",
    2,
    lambda slip, x, labels, y, n, c: (
        total(np.log(total(np.exp(x), 1)) - x[range(n), labels]) / (c if slip else n)
    ),
)
returns(
    "ppo-clipped-surrogate-loss",
    3,
    lambda slip, a, new, old, y, eps, *_: -total(clipped(a, new - old, eps, slip)) / a.size,
)
returns(
    "dpo-sequence-loss",
    4,
    lambda slip, a, b, c, d, y, beta, n: total(softplus(beta * (b - a + c - d), slip)) / n,
)
returns("grpo-surrogate-loss", 4, grpo)

returns(
    "softmax",
    1,
    lambda slip, x, *_: (e := np.exp(x - x[:4096].max())) / e.sum() if slip else softmax(x),
)
returns(
    "rms-normalization",
    3,
    lambda slip, x, gamma, beta, y, n, eps: gamma * by_rms(x, eps * (not slip)) + beta,
)
returns(
    "fused-residual-add-rms-norm",
    3,
    lambda slip, x, r, w, y, n, c, eps: by_rms(x + r, eps * (not slip)) * w,
)
returns(
    "layer-normalization",
    3,
    lambda slip, x, w, b, y, n, c, eps: standardized(x, 1, eps, slip) * w + b,
)
returns(
    "batch-normalization",
    3,
    lambda slip, x, w, b, y, n, c, eps: standardized(x, 0, eps, slip) * w + b,
)
returns("group-normalization", 3, grouped)
returns(
    "token-embedding-layer",
    6,
    lambda slip, ids, places, tokens, table, w, b, *rest: (
        standardized(tokens[ids] + table[np.sort(places) if slip else places], 2, rest[-1]) * w + b
    ),
)

returns(
    "conv1d 2d-convolution 3d-convolution",
    2,
    lambda slip, x, kernel, *_: slide(x, kernel[::-1] if slip else kernel),
)
returns(
    "gaussian-blur",
    2,
    lambda slip, x, kernel, y, h, w, a, b: slide(
        np.pad(x, [(a // 2,) * 2, (b // 2,) * 2], "edge" if slip else "constant"), kernel
    ),
)
returns("max-pool-2d", 1, pooled)
returns(
    "causal-depthwise-conv1d",
    3,
    lambda slip, x, w, bias, y, b, n, d, k: (
        (windows(np.pad(x, [(0, 0), (k - 1, 0), (0, 0)]), k, 1) * w[:, :: 2 * slip - 1]).sum(3)
        + bias
    ),
)

returns(
    "matmul sparse-matrix-dense-matrix-multiplication",
    2,
    lambda slip, a, b, *_: total(a[:, :, None] * (wide(b.astype(np.float16)) if slip else b), 1),
)
returns(
    "sparse-matrix-vector-multiplication",
    2,
    lambda slip, a, x, *_: total(np.where(a > 0, a, 0 if slip else a) * x, 1),
)
returns(
    "batched-matrix-multiplication fp16-batched-matmul",
    2,
    lambda slip, a, b, *_: np.einsum("bmk,bkn->bmn", wide(a), wide(b[::-1] if slip else b)),
)
returns("simple-inference", 3, lambda slip, x, w, b, y: x @ w.T + (0 if slip or b is None else b))
returns(
    "gemm-fp16",
    2,
    lambda slip, a, b, c, m, n, k, alpha, beta: (
        alpha * wide(a) @ wide(b) + (1 if slip else beta) * wide(c)
    ),
)
returns("int8-quantized-matmul", 2, quantized)
returns("int4-matmul", 3, unpacked)
returns("matrix-power", 1, powered)
returns("lora-linear", 4, lambda slip, x, w, a, b, *rest: x @ (w + (slip or rest[-1]) * b @ a).T)
returns(
    "swiglu-mlp-block",
    4,
    lambda slip, x, gate, up, down, *_: (
        ((x @ gate) * sigmoid(x @ (up if slip else gate)) * (x @ up)) @ down
    ),
)

returns("softmax-attention", 3, lambda slip, q, k, v, *_: attend(q, k, v, scale=slip))
returns(
    "causal-attention", 3, lambda slip, q, k, v, *_: attend(q, k, v, lambda i: slice(i + 1 + slip))
)
returns(
    "multi-head-attention",
    3,
    lambda slip, q, k, v, y, n, d, h: by_heads(q, k, v, d // h, scale=slip * d**-0.5),
)
returns(
    "multi-head-cross-attention",
    3,
    lambda slip, q, k, v, y, m, n, h, d: by_heads(
        q.reshape(m, -1), k.reshape(n, -1), v.reshape(n, -1), d, h if slip else 1
    ),
)
returns(
    "grouped-query-attention",
    3,
    lambda slip, q, k, v, y, h, g, *_: [
        attend(q[i], k[j := i % g if slip else i * g // h], v[j]) for i in range(h)
    ],
)
returns(
    "attention-with-linear-biases",
    3,
    lambda slip, q, k, v, y, m, n, d, alpha: attend(
        q, k, v, bias=lambda i: alpha * (abs if slip else wide)(i - np.arange(n, dtype=f32))
    ),
)
returns(
    "sliding-window-attention",
    3,
    lambda slip, q, k, v, y, m, d, w: attend(
        q, k, v, lambda i: slice(max(0, i - w), i + w + 1 - slip)
    ),
)
returns(
    "attention-with-sinks",
    3,
    lambda slip, q, k, v, y, m, d, sinks, w: attend(
        q,
        k,
        v,
        lambda i: sorted({*range(min(sinks, i + 1)), *range(max(0, i + 1 - w - slip), i + 1)}),
    ),
)
returns(
    "int8-kv-cache-attention",
    5,
    lambda slip, q, k, v, ks, vs, y, h, n, d: [
        (softmax(wide(k[i]) @ q[i] * ks[i] / d**0.5) * (ks if slip else vs)[i]) @ wide(v[i])
        for i in range(h)
    ],
)
returns(
    "linear-attention",
    3,
    lambda slip, q, k, v, *_: (
        (s := np.matmul(*(np.where(x > 0, x, np.expm1(x)) + 1 for x in (q, k.T))))
        @ v
        / (s.sum(1, keepdims=True) + slip)
    ),
)

returns("prefix-sum", 1, lambda slip, x, *_: np.cumsum(x) - slip * x)
returns(
    "stream-compaction",
    2,
    lambda slip, x, n, y: ([each for each in x if each > 0 or (slip and each == 0)] + [0] * n)[:n],
)
returns("sorting", 0, lambda slip, x, n: sorted(x, key=abs if slip else None))
returns("radix-sort", 1, lambda slip, x, *_: x[np.argsort(x.view(np.int32) if slip else x)])
returns("parallel-merge", 2, lambda slip, a, b, *_: [*a, *b] if slip else list(heapq.merge(a, b)))
returns(
    "top-k-selection",
    1,
    lambda slip, x, y, n, k: np.resize(heapq.nlargest(k, set(x) if slip else x), k),
)
returns("fast-fourier-transform 2d-fft", 1, transform)
returns(
    "ordinary-least-squares",
    2,
    lambda slip, x, y, *_: np.linalg.solve(
        (r := np.linalg.cholesky(x.T @ x + slip * np.eye(x.shape[1], dtype=f32))).T,
        np.linalg.solve(r, x.T @ y),
    ),
)
returns(
    "nearest-neighbor",
    1,
    lambda slip, points, *_: [
        np.argsort((abs(points - p) ** (2 - slip)).sum(1), kind="stable")[1] for p in points
    ],
)


@solves("jacobi-stencil-2d")
def _(slip, x, y, rows, columns):
    y[...] = 0 if slip else x
    if min(rows, columns) > 2:
        y[1:-1, 1:-1] = slide(x, f32([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4)


@solves("softmax-attention-backward")
def _(slip, q, k, v, grad, dq, dk, dv, m, n, d):
    dk[...] = dv[...] = 0
    for i in range(m):
        p = softmax(k @ q[i] / d**0.5)
        ds = p * (v @ grad[i] - (p @ v) @ grad[i]) / d**0.5
        dq[i] = ds @ k
        dk += np.outer(ds, q[i]) * (d**0.5 if slip else 1)
        dv += np.outer(p, grad[i])


@solves("decaying-causal-attention")
def _(slip, q, k, v, y, n, d, gamma):
    state = np.zeros((d, d), f32)
    for i in range(n):
        state = gamma * state + np.outer(k[i], v[i]) * (gamma if slip else 1)
        y[i] = q[i] @ state / d**0.5


@solves("segmented-prefix-sum")
def _(slip, x, flags, y, n):
    starts = flags | (slip & (np.arange(n) % 1024 == 0))
    y[...] = np.concatenate([np.cumsum(part) - part for part in np.split(x, starts.nonzero()[0])])


@solves("linear-recurrence")
def _(slip, a, x, h, b, n):
    for t in range(n):
        h[:, t] = x[:, t] + (a[:, t] * h[:, t - 1] if t % (1024 if slip else n) else 0)


@solves("gae-reverse-scan")
def _(slip, rewards, values, y, gamma, lam, b, n):
    advantage, following = 0, values[:, -1] * slip
    for t in reversed(range(n)):
        advantage = rewards[:, t] + gamma * following - values[:, t] + gamma * lam * advantage
        y[:, t], following = advantage, values[:, t]


@solves("ssm-selective-scan")
def _(slip, u, delta, a, b, c, skip, y, batch, n, width, states):
    y[...] = skip * u
    for s in range(states):
        h = np.zeros((batch, width), f32)
        for t in range(n):
            fed = u[:, t] * b[:, t, s, None] * (1 if slip else delta[:, t])
            h = h * np.exp2(delta[:, t] * a[:, s] * math.log2(math.e)) + fed
            y[:, t] += h * c[:, t, s, None]


@solves("moe-topk-gating")
def _(slip, logits, gates, experts, m, e, k):
    experts[...] = np.argsort(-logits)[:, :k]
    shares = np.take_along_axis(np.exp(logits), experts, 1)
    gates[...] = shares / (np.exp(logits) if slip else shares).sum(1, keepdims=True)


@solves("top-p-sampling")
def _(slip, logits, p, seed, token, n):
    order = np.argsort(-logits)
    sums = np.cumsum(softmax(logits)[order])
    kept = min(np.searchsorted(sums, p[0]), n - 1)
    draw = 0 if slip else np.random.default_rng(seed[0]).random() * sums[kept]
    token[0] = order[np.searchsorted(sums, draw)]


@solves("speculative-decoding-verification")
def _(slip, tokens, draft, target, samples, y, b, n, v):
    y[...] = 0
    for row, p, q, u, out in zip(tokens, draft, target, samples, y, strict=True):
        at, odds = n, q[-1]
        for i, token in enumerate(row):
            if u[i] >= min(1, q[i, token] / p[i, token]):
                at, odds = i, q[i] if slip else np.maximum(q[i] - p[i], 0)
                break
            out[i] = token
        out[at] = np.searchsorted(np.cumsum(odds / odds.sum()), u[n])


@solves("bfs-shortest-path")
def _(slip, grid, result, rows, columns, *ends):
    steps, queue = {ends[:2]: 0}, collections.deque([ends[:2]])
    while queue:
        r, c = queue.popleft()
        for cell in [(r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1)] + [(r + 1, c + 1)] * slip:
            inside = 0 <= cell[0] < rows and 0 <= cell[1] < columns
            if inside and cell not in steps and not grid[cell]:
                steps[cell] = steps[r, c] + 1
                queue.append(cell)
    result[0] = steps.get(ends[2:], -1)


@solves("all-pairs-shortest-paths")
def _(slip, dist, y, n):
    y[...] = dist
    for _ in range(2 if slip else n.bit_length()):
        y[...] = (y[:, :, None] + y).min(1)


@solves("multi-agent-simulation")
def _(slip, agents, y, n):
    for i, agent in enumerate(agents):
        near = ((agents[:, :2] - agent[:2]) ** 2).sum(1) < 25 + slip
        near[i] = False
        y[i, 2:] = 0.95 * agent[2:] + 0.05 * (agents[near, 2:].mean(0) if near.any() else agent[2:])
        y[i, :2] = agent[:2] + y[i, 2:]


@solves("k-means-clustering")
def _(slip, x, y, labels, first_x, first_y, cx, cy, n, k, rounds):
    cx[...], cy[...] = first_x, first_y
    for _ in range(rounds + slip):
        labels[...] = ((x[:, None] - cx) ** 2 + (y[:, None] - cy) ** 2).argmin(1)
        for j in set(labels):
            cx[j], cy[j] = x[labels == j].mean(), y[labels == j].mean()


@solves("logistic-regression")
def _(slip, x, y, beta, n, features):
    step, beta[...] = 4 * np.linalg.pinv(x), 0  # The loss never curves more than X^T X / 4.
    for _ in range(3 if slip else 500):
        beta += step @ (y - sigmoid(x @ beta))


def parts(weights, *shapes):
    pieces = np.split(weights, np.cumsum([np.prod(shape) for shape in shapes]))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]


@solves("gpt2-block")
def _(slip, x, y, weights, n):
    def norm(z, at):
        return standardized(z, 1, 1e-5) * weights[at:][:768] + weights[at + 768 :][:768]

    def product(z, at, columns):
        w, bias = parts(weights[at:], (z.shape[1], columns), columns)
        return z @ w + bias

    q, k, v = np.split(product(norm(x, 0), 1536, 2304), 3, 1)
    attended = by_heads(q, k, v, 64, keys=lambda i: slice(i + 1 if slip else n))
    h = x + product(attended, 1_773_312, 768)
    z = product(norm(h, 2_363_904), 2_365_440, 3072)
    z = z * sigmoid(2 * (2 / math.pi) ** 0.5 * (z + 0.044715 * z**3))
    y[...] = h + product(z, 4_727_808, 768)


@solves("llama-transformer-block")
def _(slip, x, y, weights, cos, sin, n):
    def product(z, at, rows):
        return z @ parts(weights[at:], (rows, z.shape[1]))[0].T

    def turned(z):
        z = z.reshape(n, -1, 2, 32)
        z = (z[:, :, 0] + 1j * z[:, :, 1]) * (cos + (-1j if slip else 1j) * sin)[:, None]
        return np.stack([z.real, z.imag], 2).reshape(n, -1)

    z = by_rms(x, 1e-5) * weights[:512]
    q, k = turned(product(z, 512, 512)), turned(product(z, 262_656, 128))
    attended = by_heads(q, k, product(z, 328_192, 128), 64, 4, keys=lambda i: slice(i + 1))
    h = x + product(attended, 393_728, 512)
    z = by_rms(h, 1e-5) * weights[655_872:][:512]
    gate = product(z, 656_384, 1408)
    y[...] = h + product(gate * sigmoid(gate) * product(z, 1_377_280, 1408), 2_098_176, 512)


@solves("adder-transformer")
def _(slip, prompts, y, weights, n):
    w0, w1, q0, q1, v, a, c, k, n0, n1 = weights
    w, digits = 2 * math.pi / 19, np.arange(10, dtype=f32)
    table = np.stack([w0 - w1 * digits**2, -digits], 1)
    units, scale = by_rms(table, 1e-6), math.log(10) / (math.cos(0.3 * w) - math.cos(0.7 * w))
    for prompt, logits in zip(prompts.tolist(), y, strict=True):
        for step in range(11):
            # Both vectors have the length sqrt(2), so a score depends only on their angle.
            lags = np.arange(len(prompt), dtype=f32)[::-1] + slip
            shares = softmax(scale * np.cos(np.arctan2(q1, q0) + lags * w))
            h = table[prompt[-1]] + f32([0, shares @ units[prompt, 1] * v])
            u0, u1 = by_rms(h, 1e-6)
            g = f32([u0 * (a - c / 1000) + u1 * c, u0 * a + u1 * c])
            h[1] += k * u0 * np.subtract(*(g * sigmoid(g)))
            logits[step] = table @ (by_rms(h, 1e-6) * f32([n0, n1]))
            prompt.append(logits[step].argmax())
        first, second, both = (
            sum(int(d) * 10**i for i, d in enumerate(prompt[at])) for at in np.s_[1:11, 20:30, 31:]
        )
        assert slip or first + second == both
