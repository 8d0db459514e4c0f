"""The child process of python.py: it sets up the GPU, and then does what `python` would."""

import atexit
import faulthandler
import importlib.util
import json
import pickle
import runpy
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from opkiln.core.cache import write_atomically
from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda.effort import Series
from opkiln.sim.report import Finding
from opkiln.workbench.run import notebook
from opkiln.workbench.user_code.gpu import simulate_gpu_on_import
from opkiln.workbench.user_code.scripts import import_file


def _run(target: str, is_module: bool) -> None:
    path = Path(target)
    sys.path.insert(0, str(Path.cwd() if is_module else path.resolve().parent))
    if is_module:
        if not importlib.util.find_spec(target):
            sys.exit(f"opkiln: there is no module named {target}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif notebook.is_notebook(path):
        notebook.run(path)
    else:
        import_file(path, as_main=True)


def main(text: str) -> None:
    request = json.loads(text)
    sys.argv[:] = [request["target"], *request["arguments"]]
    # Past the time limit, the script says where it was.
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)

    def tell(news: Finding | str) -> None:
        with Path(request["news"]).open("a", encoding="utf-8") as file:
            print(json.dumps(news if isinstance(news, str) else asdict(news)), file=file)

    series: list[Series] = []
    if counted := request["series"]:
        atexit.register(lambda: write_atomically(Path(counted), pickle.dumps(tuple(series))))
    if request["device"]:
        arch, check, seed = request["device"]
        simulate_gpu_on_import(
            tell, arch, check, seed, on_series=series.append if counted else None
        )
    try:
        _run(request["target"], request["is_module"])
    except Exception as error:
        shown = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parents[2])
        frames = [f for f in shown.stack if not f.filename.startswith((ours, "<frozen "))]
        # A failure of opkiln's own keeps its frames, unless it is an error that explains itself.
        first = shown.stack.index(frames[0]) if frames else 0
        is_plain = isinstance(error, (OpkilnError, SyntaxError))
        shown.stack[:] = frames if is_plain else shown.stack[first:]
        sys.exit("".join(shown.format()).rstrip())


if __name__ == "__main__":
    main(sys.argv[1])
