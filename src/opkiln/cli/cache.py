"""`opkiln warm` and `opkiln cache`."""

import typer

from opkiln.cli.common import (
    Backends,
    Dtypes,
    Json,
    Ops,
    Shapes,
    console,
    print_json,
    table,
    with_progress,
)
from opkiln.core import cache as caching
from opkiln.core import registry
from opkiln.core.errors import OpkilnError
from opkiln.core.tuning import tuning_dir
from opkiln.workbench import warm as warming
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import workloads

cache = typer.Typer(no_args_is_help=True)


def warm(
    ops: Ops = None,
    backends: Backends = None,
    shapes: Shapes = None,
    dtypes: Dtypes = None,
    as_json: Json = False,
) -> None:
    sizes = selection.shapes_named(shapes or [])
    types = [selection.dtype_named(name) for name in dtypes or []]
    if sizes and not ops:
        raise OpkilnError("--shape needs an operator, as in: opkiln warm softmax --shape 512x512")
    counts = {}
    for backend in selection.backends_named(backends or []):
        device = selection.device_for(backend, simulate=False)
        work = [
            (op, workload)
            for op in selection.operators_named(ops or [])
            if registry.variants(op, backend)
            for workload in workloads(op, backend, sizes, types)
        ]
        if not (launches := warming.launches_for(work, backend, device)):
            raise OpkilnError(f"nothing to compile for {backend}: `opkiln list` shows the dtypes")
        shown = with_progress(launches, lambda step: step.source.entry[:60])
        counts[backend] = len(
            list(zip(shown, warming.compile_all(launches, backend, device), strict=True))
        )
    if as_json:
        return print_json(kernels=counts, folder=str(caching.cache_dir()))
    for backend, count in counts.items():
        print(f"{count} {backend} kernels are ready in {caching.cache_dir()}")


@cache.command()
def info(as_json: Json = False) -> None:
    """Say where the cache is, and what it holds."""
    kinds = {kind: list(sizes.values()) for kind, sizes in caching.entries().items()}
    if as_json:
        held = {kind: {"entries": len(each), "bytes": sum(each)} for kind, each in kinds.items()}
        return print_json(folder=str(caching.cache_dir()), kinds=held, tuning=str(tuning_dir()))
    listing = table("kind", "entries", "MiB", numeric=("entries", "MiB"))
    for kind, sizes in kinds.items():
        listing.add_row(kind, str(len(sizes)), f"{sum(sizes) / 2**20:.1f}")
    print(f"Compiled kernels: {caching.cache_dir()}")
    console().print(listing if kinds else "It is empty.")
    print(f"Tuning results, which `cache clear` leaves alone: {tuning_dir()}")


@cache.command()
def clear(as_json: Json = False) -> None:
    """Delete the compiled kernels. Tuning results and any other files stay."""
    count, nbytes = caching.clear()
    if as_json:
        return print_json(folder=str(caching.cache_dir()), entries=count, bytes=nbytes)
    print(f"Deleted {count} entries ({nbytes / 2**20:.1f} MiB) from {caching.cache_dir()}")
