"""Explain a variant of one of our operators."""

from opkiln.backends.checking import checking
from opkiln.backends.cuda.compiler import compile_kernel
from opkiln.core.contract import Operator, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Launch
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.planning import recording
from opkiln.dispatch.routes import run
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.cuda.cost import CostModel
from opkiln.sim.cuda.effort import Resources
from opkiln.sim.report import joined
from opkiln.workbench.bench import runner
from opkiln.workbench.explain import bang, source
from opkiln.workbench.explain.advice import Explanation
from opkiln.workbench.explain.analysis import explain_kernels
from opkiln.workbench.explain.examples import with_examples
from opkiln.workbench.explain.fixes import Facts
from opkiln.workbench.measure import limits
from opkiln.workbench.support import selection
from opkiln.workbench.support.cards import chosen_arch
from opkiln.workbench.support.workloads import cut_to_fit, label_of, usual_among, workloads
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch


def explain_operator(
    name: str, backend: str, variant: str | None, shape: str | None, dtype: str | None, sim: bool
) -> Explanation:
    """Count a variant in its simulator. With a GPU, also measure it at its usual size."""
    op, (backend,) = selection.operators_named([name])[0], selection.backends_named([backend])
    shapes = [selection.shape_named(shape)] if shape else []
    chosen = workloads(op, backend, shapes, [selection.dtype_named(dtype)] if dtype else [])
    if not chosen:
        raise OpkilnError(f"{op.base} has no such kernel on {backend}; see `opkiln list {op.base}`")
    workload = usual_among(chosen)
    small = workload if shape else cut_to_fit(workload)
    explanation = _explain_variant(op, small, backend, variant)
    if (device := selection.device_for(backend, sim)).type == "cuda":
        entries = runner.bench(op, workload, [backend], device, variant is not None).entries
        timed = (e for e in entries if e.variant == variant or (e.default and not variant))
        explanation.share_of_limit = next(timed).share_of_limit
    return explanation


def _explain_variant(
    op: Operator, workload: Workload, backend: str, variant: str | None
) -> Explanation:
    if backend not in ("cuda", "bang"):
        raise OpkilnError(f"explain reads the simulators' counts, and {backend} has none")
    arguments = workload.arguments(Samples.seeded(workload.dtype), workload.shape)
    expected = oracle.expected_outputs(op, arguments)
    forget_plans()
    with checking(count=True) as reports, recording() as planned:
        got = as_tuple(run(op, arguments, backend, variant))
    report = joined(reports)
    (plan,) = (each.plan for each in planned)
    subject = f"{op.base} {backend} {plan.variant}"
    explanation = Explanation(
        subject, label_of(workload), first_mismatch(got, expected), report=report
    )
    least = limits.cost(op, arguments, expected, backward=False)
    explanation.findings += report.findings
    if backend == "bang":
        explanation.findings += with_examples(bang.advise(report, least[0]), op, is_bang=True)
        return explanation
    model = CostModel(chosen_arch() or DEFAULT_ARCH)
    resources: dict[str, Resources] = {}
    try:
        for step in (step for step in plan.steps if isinstance(step, Launch)):
            resources |= source.resources_in(compile_kernel(step.source, model.card.arch).report)
    except OpkilnError:
        explanation.notes.append("Registers and spills are unknown: they need NVRTC.")
    explain_kernels(
        explanation,
        model,
        lambda series: Facts(model.card, resources.get(series.kernel)),
        op,
        least,
    )
    return explanation
