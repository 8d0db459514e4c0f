"""How the dimensions in front of (length, head size) pair queries with keys and values."""

from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import Shape, TensorInfo


def leading_shapes(
    q: TensorInfo, k: TensorInfo, v: TensorInfo, enable_gqa: bool
) -> tuple[Shape, Shape]:
    """(*batch, heads) of the result, and (*batch, heads of k and v). Both are () for 2-D input.

    Head h of the result reads head h // group of k and v.
    """
    try:
        return _leading_shapes(q, k, v, enable_gqa)
    except OpkilnError as error:
        raise OpkilnError(f"{error}; got q {q.shape}, k {k.shape} and v {v.shape}") from None


def _leading_shapes(
    q: TensorInfo, k: TensorInfo, v: TensorInfo, enable_gqa: bool
) -> tuple[Shape, Shape]:
    rank = max(q.rank, k.rank, v.rank) - 2
    if enable_gqa and min(q.rank, k.rank, v.rank) < 3:
        raise OpkilnError("enable_gqa needs (..., heads, length, head size)")
    if rank == 0:
        return (), ()
    padded = ((1,) * (rank + 2 - x.rank) + x.shape[:-2] for x in (q, k, v))
    *batches, (of_q, of_k, of_v) = zip(*padded, strict=True)
    batch = tuple(_broadcast(sizes, "the batch sizes") for sizes in batches)
    kv_heads = _broadcast((of_k, of_v), "the head counts of k and v")
    if of_q == 1 and not enable_gqa:
        of_q = kv_heads
    if of_q != kv_heads and kv_heads != 1:
        if kv_heads == 0 or of_q % kv_heads:
            raise OpkilnError(
                f"q has {of_q} heads, which is no multiple of the {kv_heads} of k and v"
            )
        if not enable_gqa:
            raise OpkilnError(
                f"q has {of_q} heads and k and v have {kv_heads}; "
                "pass enable_gqa=True to share them"
            )
    return (*batch, of_q), (*batch, kv_heads)


def _broadcast(sizes: Shape, what: str) -> int:
    others = [size for size in sizes if size != 1]
    if any(size != others[0] for size in others):
        raise OpkilnError(f"{what} must be equal or 1")
    return others[0] if others else 1
