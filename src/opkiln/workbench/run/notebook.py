"""Notebooks: run one from its file, and what `%load_ext opkiln` adds to a live one."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from opkiln.core.errors import MissingPackageError, OpkilnError
from opkiln.core.text import read_text
from opkiln.sim.report import Finding
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.support.toolchains import gpu_arch
from opkiln.workbench.user_code import gpu

_MOST_BYTES = 256 << 20  # Saved outputs may hold pictures.
_IS_CODE = {"code": True, "markdown": False, "raw": False}


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def cells_of(path: Path) -> dict[int, str]:
    """Return the source of each code cell, by its place among all cells, counted from 1."""
    text = read_text(path, "notebook", _MOST_BYTES, is_code=True)
    try:
        cells = enumerate(json.loads(text)["cells"], 1)
        code = {n: "".join(cell["source"]) for n, cell in cells if _IS_CODE[cell["cell_type"]]}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OpkilnError(
            f"{path} is not a notebook in Jupyter's format 4 ({type(error).__name__}: {error})"
        ) from None
    if not importlib.util.find_spec("IPython"):
        raise MissingPackageError("running a notebook", "ipython", "notebook")
    return code


def run(path: Path) -> None:
    """Run the cells in order, in the notebook's folder, up to the first that fails."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    cells, path = cells_of(path), path.absolute()
    os.chdir(path.parent)
    os.environ.setdefault("MPLBACKEND", "agg")
    plain = {"colors": "nocolor", "xmode": "Plain", "enable_tip": False}
    config = Config(InteractiveShell=plain, HistoryManager={"enabled": False})
    shell: Any = InteractiveShell.instance(config=config)
    shell.enable_matplotlib = lambda *_, **__: (None, "agg")  # There is nowhere to show a plot.
    _add_magic(shell)
    shell.extension_manager.loaded.add("opkiln")
    for number, source in cells.items():
        shell.compile.get_code_name = lambda *_, number=number: f"{path}, cell {number}"
        if not shell.run_cell(source, store_history=True).success:
            sys.exit(f"opkiln: cell {number} of {path.name} failed")


def load_ipython_extension(shell: Any) -> None:
    """Add `%%cuda`, and where there is no GPU, a simulated one."""
    _add_magic(shell)
    if gpu_arch() is not None:
        return

    def tell(news: Finding | str) -> None:
        print(f"opkiln: {news}" if isinstance(news, str) else news, file=sys.stderr)

    def cell_name(file: str) -> str:
        return " ".join(shell.compile.format_code_name(file) or [file])

    print("opkiln: there is no GPU, so `cuda` is a simulated one", file=sys.stderr)
    gpu.simulate_gpu_on_import(tell, file_name=cell_name)


def _add_magic(shell: Any) -> None:
    from IPython.core.error import UsageError

    def cuda(line: str, cell: str) -> None:
        """Build and run the cell as a CUDA program. It takes the options of `opkiln run`."""
        with scratch_folder() as folder:
            # The blank line stands for this magic's own, so that lines are numbered as in the cell.
            (source := folder / "cell.cu").write_text(f"\n{cell}", "utf-8")
            command = [sys.executable, "-P", "-m", "opkiln", "run", str(source), "-I", "."]
            pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with subprocess.Popen(
                [*command, *shlex.split(line)], errors="replace", **pipes
            ) as child:
                for printed in child.stdout or ():
                    print(printed.replace(str(source), "cell"), end="")
        if child.returncode:
            raise UsageError("the cell's program failed")

    shell.register_magic_function(cuda, "cell")
