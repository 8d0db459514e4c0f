"""Check and time whole models: eager, accelerated, compiled, and with Liger. They share weights."""

import copy
import functools
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from opkiln.core.dtypes import dtype_name
from opkiln.core.tensors import Shape
from opkiln.integrations.accelerate import accelerate, acceleration_report
from opkiln.integrations.backend import backend
from opkiln.workbench.bench.tasks import Task, built, stepper
from opkiln.workbench.measure import timing


@dataclass
class ModelEntry:
    """The result of one way to run a model."""

    name: str
    status: str = "ok"  # or "wrong"
    difference: float | None = None  # This is the relative distance from eager; see `_evidence`.
    median_ms: float | None = None  # This is for a step, or for each new token of `generate`.
    speedup: float | None = None  # This is eager's time over this entry's.
    peak_bytes: int | None = None  # This is measured only on a GPU.
    first_step_s: float | None = None  # This includes whatever is compiled or loaded for it.


@dataclass
class ModelResult:
    model: str
    dtype: str
    step: str
    shape: tuple[int, ...]
    entries: list[ModelEntry]
    taken: list[str] = field(default_factory=list)  # the operators that `accelerate` took over
    autocast: str | None = None

    @property
    def eager(self) -> ModelEntry:
        return self.entries[0]

    @property
    def accelerated(self) -> ModelEntry:
        return self.entries[1]


def title(model: str, dtype: str, autocast: str | None, step: str, shape: Shape) -> str:
    """Name a task as tables do, such as "gpt2 autocast training 8x1024"."""
    return f"{model} {'autocast' if autocast else dtype} {step} {'x'.join(map(str, shape))}"


class Contender(NamedTuple):
    entry: ModelEntry
    model: Any
    step: Callable[..., Tensor]
    is_compiled: bool = False


def contenders(task: Task, device: torch.device, compiled: bool) -> Iterator[Contender]:
    eager: Any = built(task, device)
    step = stepper(task, eager, device)

    def twin() -> Any:
        return copy.deepcopy(eager, {id(each): each for each in eager.parameters()})

    yield Contender(ModelEntry("eager"), eager, partial(step, eager))
    model = accelerate(twin(), fused_loss=task.fused_loss)
    yield Contender(ModelEntry("opkiln"), model, partial(step, model))
    if compiled and task.step == "generate":
        if device.type == "cuda":  # There, a static cache makes `transformers` compile the model.
            static = partial(step, model := twin(), cache_implementation="static")
            yield Contender(ModelEntry("torch.compile"), model, static, True)
    elif compiled:
        for name, compiler in (("torch.compile", "inductor"), ("opkiln backend", backend)):
            whole = torch.compile(model := twin(), backend=compiler, dynamic=False)
            yield Contender(ModelEntry(name), model, partial(step, whole), True)
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers")
        if apply := getattr(liger, f"apply_liger_kernel_to_{eager.config.model_type}", None):
            yield Contender(ModelEntry("Liger"), model := twin(), _patched(apply, model, step))


def _patched(apply: Any, model: nn.Module, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Liger also patches the model's Python module, which must not reach the other contenders."""
    namespace = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(namespace):
        apply(model=model)
        patched = dict(namespace)
    return mock.patch.dict(namespace, patched)(partial(step, model))


def _evidence(task: Task, contender: Contender, is_exact: bool) -> Tensor:
    """Return what is compared with eager's: logits, or the gradients with dropout off.

    Turning dropout off would compile a model again, so without `is_exact` training gives its loss.
    """
    model, step = contender.model, contender.step
    if task.step == "generate":  # The first token is forced, as rounding may choose another.
        forced: dict[str, Any] = {"begin_suppress_tokens": [*range(1, model.config.vocab_size)]}
        result: Any = step(return_dict_in_generate=True, output_logits=True, **forced)
        return result.logits[1]
    if task.step != "training" or not is_exact:
        return step().float()
    model.eval()
    step()
    model.train()
    return torch.cat(
        [p.grad.flatten()[:4096].float() for p in model.parameters() if p.grad is not None]
    )


def take_first_step(contender: Contender) -> None:
    start = time.perf_counter()
    contender.step().cpu()
    contender.entry.first_step_s = time.perf_counter() - start
    contender.model.zero_grad()
    torch.cuda.empty_cache()


def _check(task: Task, found: list[Contender]) -> None:
    is_narrow = (task.autocast or task.dtype) != torch.float32
    expected = functools.cache(partial(_evidence, task, found[0]))
    for each in found:
        is_exact = not each.is_compiled
        result, wanted = _evidence(task, each, is_exact), expected(is_exact)
        each.entry.difference = float((result - wanted).norm() / wanted.norm())
        allowed = 0.1 if is_narrow else 1e-4 if is_exact else 1e-2
        each.entry.status = "ok" if each.entry.difference <= allowed else "wrong"


def measured(task: Task, found: list[Contender], device: torch.device) -> ModelResult:
    """Check the contenders, and time those that pass."""
    for each in found:
        if each.entry.first_step_s is None:
            take_first_step(each)
    _check(task, found)
    passed = [each for each in found if each.entry.status == "ok"]
    for each in passed if device.type == "cuda" else ():
        each.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        each.step()
        each.entry.peak_bytes = torch.cuda.max_memory_allocated()
    times = timing.end_to_end([each.step for each in passed], device)
    for each, own in zip(passed, times, strict=True):
        each.entry.median_ms = own.median / 1000 / (task.new_tokens or 1)
        each.entry.speedup = times[0].median / own.median
    taken = sorted({each.op for each in acceleration_report(found[1].model) if each.taken})
    entries = [each.entry for each in found]
    autocast = dtype_name(task.autocast) if task.autocast else None
    return ModelResult(
        task.model, dtype_name(task.dtype), task.step, task.shape, entries, taken, autocast
    )


def bench(task: Task, device: torch.device, compiled: bool) -> ModelResult:
    torch.compiler.reset()  # A forward may be compiled only so many times.
    return measured(task, list(contenders(task, device, compiled)), device)
