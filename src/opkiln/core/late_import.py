"""Put off an import until it is needed, or some work until a module has been imported."""

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class Deferred:
    """Stands for a module, which is imported when one of its attributes is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def once_imported(name: str, action: Callable[[], object]) -> None:
    """Call `action` now if the module `name` has been imported, and otherwise right after it is."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Watcher(name, action))


class _Watcher(threading.local):
    """A finder that watches the module, and opkiln's own modules, while they load.

    One of ours may be the importer. The action then waits for that one too, since it may import it.
    """

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._loading = 0  # how many watched modules this thread is in the middle of

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name and not name.startswith("opkiln."):
            return None
        # Other watchers may wait for the same module, and only the first finder is asked.
        later = (
            f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if isinstance(f, _Watcher)
        )
        spec = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        spec = spec or PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            load = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self._watch(load, module)
        return spec

    def _watch(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._loading += 1
        try:
            load(module)
        finally:
            self._loading -= 1
        if not self._loading and self._name in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()
