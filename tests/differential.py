"""Random operators, shapes, strides, dtypes and special values against float64, round after round.

python tests/differential.py --backend cuda --seconds 600 [--sim] [--first SEED]

A seed alone decides its round, so `--first SEED --seconds 0` repeats a failure. A result
within the bound but further from float64 than PyTorch's is printed and counted as rough. It is no
failure here: on a random shape PyTorch is sometimes exact, as for attention over one key.
"""

import argparse
import math
import random
import sys
import time
from collections import Counter

import torch
from helpers import OPERATORS

from opkiln.core.contract import Case
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.dispatch.direct import infos
from opkiln.dispatch.planning import describe
from opkiln.workbench import check
from opkiln.workbench.support import selection
from opkiln.workbench.verify import oracle

SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0)


def size(choose, most):
    """Mostly at, or one from, a multiple of a power of two."""
    n = int(most ** choose.random())
    unit = choose.choice([1, 8, 8, 64])
    return max(1, n if n < unit else n // unit * unit + choose.choice([0, 0, 0, 1, -1]))


def arguments_of(op, choose, samples, most):
    """A workload's at a random shape, or those of a case."""
    if not op.workloads or choose.random() < 0.2:
        return choose.choice(list(op.cases(samples))).arguments
    workload = choose.choice(op.workloads)
    while True:
        # Sizes such as the colours of a pixel must stay.
        shape = tuple(n if n in (3, 4) else size(choose, most) for n in workload.shape)
        count = (workload.elements or math.prod)(shape)
        # Beyond 2^15 samples, correlate's oracle is an FFT, which is too rough for float64.
        if op.base == "correlate" and count > 2**15:
            continue
        if count * (shape[-2] if op.base == "attention" else 1) ** 0.5 > most:
            continue
        try:
            arguments = workload.arguments(samples, shape)
            tensors, scalars, options = op.signature.split(arguments)
            describe(op, infos(tensors), scalars, options)
        except OpkilnError:
            continue
        return arguments


def disguised(x, choose, spoil):
    """The same values, with the dimensions in any order, gaps and an offset; or some special."""
    order, strides, reach = list(range(x.dim()))[::-1], [0] * x.dim(), 1
    if choose.random() < 0.4:
        choose.shuffle(order)
    is_loose = choose.random() < 0.4
    for dim in order:
        strides[dim] = reach * (2 if is_loose and choose.random() < 0.2 else 1)
        reach = strides[dim] * max(x.shape[dim], 1) + is_loose * choose.choice([0, 1, 8])
    offset = choose.choice([0, 0, 0, 1, 8])
    y = x.new_zeros(reach + offset).as_strided(x.shape, strides, offset).copy_(x)
    for _ in range(3 * (spoil and x.is_floating_point() and x.itemsize > 1 and x.numel() > 0)):
        y[tuple(map(choose.randrange, x.shape))] = choose.choice(SPECIAL)
    return y


def one_round(seed, backend, device, most):
    """The verdict of `opkiln check` on one random case."""
    choose = random.Random(seed)
    op = choose.choice([op for op in OPERATORS if check.subjects([op], backend, device, [])])
    subjects = check.subjects([op], backend, device, [])
    defaults = [subject for subject in subjects if subject.variant is None]
    subject = choose.choice(choose.choice([defaults, defaults, subjects]))
    arguments = arguments_of(op, choose, Samples.seeded(subject.dtype, seed=seed), most)
    spoil = choose.random() < 0.25 and op.base != "attention"  # which takes finite values only
    # With an infinite weight, the order of layer_norm's terms decides between NaN and infinity.
    spared = arguments[1] if op.base == "layer_norm" else None
    arguments = oracle.map_tensors(
        op, arguments, lambda x: disguised(x, choose, spoil and x is not spared)
    )
    label = ", ".join(f"{tuple(x.shape)}:{x.stride()}" for x in oracle.tensors_of(op, arguments))
    cases = op.cases
    object.__setattr__(op, "cases", lambda _: [Case(label + ", special" * spoil, arguments)])
    try:
        (verdict,) = check.check([subject], workers=1)
    finally:
        object.__setattr__(op, "cases", cases)
    return verdict


def outcome(verdict):
    if not verdict.failures:
        return "passed" if verdict.passed else "skipped"
    is_rough = all(failure.message.startswith("the RMS error") for failure in verdict.failures)
    return "rough" if is_rough else "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--sim", action="store_true")
    options = parser.parse_args()
    device = selection.device_for(options.backend, options.sim)
    most = 2**21 if device.type == "cuda" or options.backend == "cpu" else 2**14
    counts, end = Counter(), time.monotonic() + options.seconds
    while not counts or time.monotonic() < end:
        seed = options.first + counts.total()
        try:
            verdict = one_round(seed, options.backend, device, most)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
        counts[outcome(verdict)] += 1
        for failure in verdict.failures:
            subject = verdict.subject
            print(seed, subject.op.name, subject.variant, subject.dtype, failure, flush=True)
    print(options.backend, dict(counts))
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    torch.set_num_threads(2)
    main()
