"""`opkiln list`."""

from dataclasses import asdict
from itertools import groupby
from typing import Annotated

import typer

from opkiln.cli.common import Json, console, print_json, table
from opkiln.core.dtypes import EVERY_DTYPE, dtype_name, dtype_names
from opkiln.core.registry import kernels


def list_kernels(
    op: Annotated[
        str | None, typer.Argument(metavar="OP", help="One operator; all of them by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    records = sorted(kernels(op and op.lower()), key=lambda record: record.op)
    if as_json:
        listed = [{**asdict(r), "dtypes": list(map(dtype_name, r.dtypes))} for r in records]
        print_json(kernels=listed)
        return
    listing = table("operator", "backend", "variants", "layout", "dtypes")
    for key, group in groupby(records, lambda r: (r.op, r.backend, r.layout, r.dtypes)):
        name, backend, layout, dtypes = key
        accepted = "every dtype" if dtypes == EVERY_DTYPE else dtype_names(dtypes)
        listing.add_row(name, backend, ", ".join(r.variant for r in group), layout, accepted)
    console().print(listing)
