"""Turn preprocessed CUDA C++ into C++, keeping every line number.

include/opkiln_sim/kernel.h defines what the rewritten code calls.
"""

from itertools import pairwise

from opkiln.sim.launches import assembly_in, move_body, rewrite_launches
from opkiln.sim.tokens import Code

# When checking, shared variables lie so far apart that an overrun of one cannot land in the next.
_SHARED_ALIGNMENT = {False: 128, True: 65536}
_ATTRIBUTES = ("__attribute__", "alignas")
_REFUSED = {
    "__cluster_dims__": "thread-block clusters, which need sm_90",
    "cudaLaunchKernel": "cudaLaunchKernel; launch with <<<grid, block>>>",
    "cudaLaunchCooperativeKernel": "cooperative launches",
}


def rewrite(code: Code, checked: bool) -> str:
    _refuse_what_is_not_modelled(code)
    for at in code.find("__shared__"):
        _rewrite_shared(code, at, _SHARED_ALIGNMENT[checked])
    for at in code.find("__global__"):
        _rewrite_kernel(code, at, checked)
    rewrite_launches(code, "oksim::configure")
    return code.edited()


def _refuse_what_is_not_modelled(code: Code) -> None:
    for at, word in enumerate(code.words):
        if word in _REFUSED:
            raise code.error(at, f"the simulator does not model {_REFUSED[word]}")
    for at, ptx in assembly_in(code):
        raise code.error(at, f"the simulator does not run inline PTX: {ptx}")


def _rewrite_kernel(code: Code, keyword: int, checked: bool) -> None:
    """Move a kernel's body into a lambda, which the simulator calls once for each thread."""
    # Kernels are told apart by address, so none may be inlined, cloned or merged with its twin.
    code.replace(keyword, "__attribute__((noinline, noipa))")
    bounds = ""
    for at in code.walk(code.start_of_declaration(keyword)):
        if code[at] == "__launch_bounds__":
            code.replace(at, "")
            bounds = code.cut(at + 1, code.partner(at + 1))
        elif code[at] == ";":
            return
        elif code[at] == "{" and at > keyword:
            limit = f"oksim::launch_bounds{bounds or '()'}"
            return move_body(code, at, limit, "oksim::reach_end();" if checked else "")


def _rewrite_shared(code: Code, keyword: int, alignment: int) -> None:
    parts = []
    for at in code.walk(code.start_of_declaration(keyword)):
        parts.append(at)
        if code[at] == ";":
            break
        if code[at] == "=":
            raise code.error(at, "a __shared__ variable cannot have an initializer")
    # The variable's own alignment is always less than the one that it is given here.
    for at in parts:
        if code[at] in _ATTRIBUTES:
            code.cut(at, code.partner(at + 1))
    externs = [at for at in parts if code[at] == "extern"]
    if not externs:
        code.replace(keyword, f"__attribute__((aligned({alignment}))) thread_local")
        return

    # `extern __shared__ float tile[];` becomes a reference to the launch's dynamic memory.
    code.replace(keyword, "")
    code.replace(externs[0], "")
    words = [at for at in parts if code[at] not in (*_ATTRIBUTES, "(", "[")]
    depth = 0
    for name, after in pairwise(words):
        depth += (code[name] == "<") - (code[name] == ">")
        if depth == 0 and code[after] in (",", ";"):
            code.surround(name, "(&", ")")
            code.surround(after, before=" = oksim::DynamicShared{}")
