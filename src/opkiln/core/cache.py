"""The disk cache of compiled kernels.

An entry is its payload behind a digest of the key and the payload. It is written under a unique
name and renamed into place, so there are no locks, and whatever fails the digest is a miss.
"""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from opkiln.core.errors import OpkilnError

_KINDS = ("host", "cuda", "triton", "bang", "sim", "load")
_DIGEST_BYTES = hashlib.sha256().digest_size
_unwritable: set[Path] = set()


def cache_dir() -> Path:
    return user_dir("OPKILN_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache", "opkiln")


def user_dir(own_variable: str, xdg_variable: str, xdg_default: str, name: str) -> Path:
    if chosen := os.environ.get(own_variable):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path.expanduser can raise)
    base = Path(os.environ.get(xdg_variable, ""))
    if not base.is_absolute():
        base = Path(os.path.expanduser(xdg_default))  # noqa: PTH111
    return base / name


def cached(kind: str, key_parts: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """Return the stored result of `build`. `key_parts` must hold all that it depends on."""
    assert kind in _KINDS
    key = hashlib.sha256(repr(list(key_parts)).encode()).hexdigest()
    root = cache_dir()
    path = root / kind / key
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    payload = build()
    try:
        write_atomically(path, _digest(key, payload) + payload)
    except OSError as error:
        if root not in _unwritable:
            _unwritable.add(root)
            warnings.warn(
                f"opkiln cannot write to its cache {root} ({error.strerror}), so every process "
                "will compile again; set OPKILN_CACHE_DIR to a writable folder",
                stacklevel=2,
            )
    return payload


def entries() -> dict[str, dict[Path, int]]:
    """List the files that `cached` wrote, with their sizes, by kind. Others are left out."""
    found: dict[str, dict[Path, int]] = {}
    for kind in _KINDS:
        for path in (cache_dir() / kind).glob("[0-9a-f]" * 2 * _DIGEST_BYTES):
            with contextlib.suppress(OSError):
                found.setdefault(kind, {})[path] = path.stat().st_size
    return found


def clear() -> tuple[int, int]:
    """Returns how many entries went, and their bytes."""
    sizes = {path: size for kind in entries().values() for path, size in kind.items()}
    for path in sizes:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise OpkilnError(f"cannot delete {path}: {error.strerror}") from error
    return len(sizes), sum(sizes.values())


def write_atomically(path: Path, data: bytes) -> None:
    """Readers of `path` see all of the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
