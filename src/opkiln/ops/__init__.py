"""One folder for each operator or close family: its contract, and its kernels by backend.

A folder's `triton.py` and `bang.py` register their own variants, and are read on first use.
"""

from pathlib import Path

from opkiln.core.registry import register_later

for _backend in ("triton", "bang"):
    for _file in sorted(Path(__file__).parent.glob(f"*/{_backend}.py")):
        register_later(_backend, f"{__name__}.{_file.parent.name}.{_backend}")
