"""What a case is, and the kernel that runs a group of them.

A case's PTX names its operands with `$`. The thread's input i is `$hi`, `$ri` or `$li` for its low
16, 32 or 64 bits, and its outputs are `$Hi`, `$Ri` and `$Li`. The names of PLACES are operands too.
The registers p and q (predicates), t and u (32 bits) and x and y (64 bits) are free to use.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

THREADS = 128
SLOT_WORDS = 16  # Each thread has this many 64-bit words of global and of shared memory.

# For each name, its constraint and its value.
PLACES = {
    "global": ("l", "global + thread * kSlot"),  # the thread's slot
    "shared": ("r", "address(tile + threadIdx.x * kSlot)"),
    "generic": ("l", "tile + threadIdx.x * kSlot"),
    "globals": ("l", "global + (thread - threadIdx.x) * kSlot"),  # the slots of the whole block
    "tile": ("r", "address(tile)"),
    "barrier": ("r", "address(&barrier)"),  # an mbarrier that counts the block's threads
    "map": ("l", "&map"),  # all of global memory, as blocks x 128 x 32 words, in boxes of 64 rows
    "block": ("r", "unsigned(thread / kThreads)"),
    "thread": ("r", "threadIdx.x"),
    "peer": ("r", "blockIdx.x % 2 ^ 1"),  # the rank of the other block of the cluster
}
_TYPES = {"h": "unsigned short", "r": "unsigned", "l": "Word"}
_OPERAND = re.compile(r"\$(\w+)")
_REGISTERS = ".reg .pred p, q; .reg .b32 t, u; .reg .b64 x, y;"


class Case(NamedTuple):
    name: str
    ptx: str  # Each line is one asm statement.
    inputs: Sequence[str] = ()  # the kind of each input, as operands.py draws them
    result: str = "b64"  # the type that the outputs and the memory are compared as
    memory: str = "b64"  # the kind of what memory holds at the start
    tolerance: float = 0  # as a share of 1 + |the GPU's result|; with 0 the bits must be equal

    @property
    def outputs(self) -> list[str]:
        return sorted({name for name in _OPERAND.findall(self.ptx) if name[0].isupper()})


class Group(NamedTuple):
    """Cases that are compiled as one kernel, in which blockIdx.y picks the case."""

    name: str
    cases: Sequence[Case]

    @property
    def uses_memory(self) -> bool:
        return any(PLACES.keys() & set(_OPERAND.findall(case.ptx)) for case in self.cases)

    @property
    def blocks(self) -> int:
        return 2 if self.uses_memory else 8

    @property
    def inputs(self) -> int:
        return max(1, *(len(case.inputs) for case in self.cases))

    @property
    def outputs(self) -> int:
        return max(1, *(len(case.outputs) for case in self.cases))

    def source(self) -> str:
        return _KERNEL % {
            "threads": THREADS,
            "slot": SLOT_WORDS,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "uses_memory": self.uses_memory,
            "cases": "\n".join(f"case {i}: {_body(c)} break;" for i, c in enumerate(self.cases)),
        }


_KERNEL = """namespace ok {
using Word = unsigned long long;
struct alignas(64) Map { Word opaque[16]; };
constexpr int kThreads = %(threads)d, kSlot = %(slot)d;
__device__ inline unsigned address(void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline void meet() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__global__ void run(const __grid_constant__ Map map, const Word* in, Word* out, Word* global,
                    Word* shared) {
  __shared__ alignas(1024) Word tile[kThreads * kSlot];
  __shared__ Word barrier;
  const Word thread = (Word(blockIdx.y) * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  in += thread * %(inputs)d, out += thread * %(outputs)d;
  if (%(uses_memory)d) {
    for (int i = 0; i < kSlot; ++i) tile[threadIdx.x * kSlot + i] = shared[thread * kSlot + i];
    if (threadIdx.x == 0)
      asm volatile("mbarrier.init.shared.b64 [%%0], %%1; fence.mbarrier_init.release.cluster;"
                   :: "r"(address(&barrier)), "n"(kThreads) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
    meet();
  }
  switch (blockIdx.y) {
%(cases)s
  }
  if (%(uses_memory)d) {
    meet();
    for (int i = 0; i < kSlot; ++i) shared[thread * kSlot + i] = tile[threadIdx.x * kSlot + i];
  }
}
}
"""


def _body(case: Case) -> str:
    declared = (f"{_TYPES[name[0].lower()]} {name} = 0;" for name in case.outputs)
    stored = (f"out[{name[1:]}] = {name};" for name in case.outputs)
    return " ".join(["{", *declared, *map(_statement, case.ptx.splitlines()), *stored, "}"])


def _statement(ptx: str) -> str:
    names = sorted(set(_OPERAND.findall(ptx)))  # The outputs come first, as capitals do.
    text = _OPERAND.sub(lambda name: f"%{names.index(name[1])}", ptx.replace("%", "%%"))
    outputs = [f'"+{name[0].lower()}"({name})' for name in names if name[0].isupper()]
    inputs = [
        '"{}"({})'.format(*PLACES.get(name) or (name[0], f"({_TYPES[name[0]]})in[{name[1:]}]"))
        for name in names[len(outputs) :]
    ]
    operands = f'{", ".join(outputs)} : {", ".join(inputs)} : "memory"'
    return f'asm volatile("{{ {_REGISTERS} {text} }}" : {operands});'


def bits_of(type_name: str) -> int:
    """Return the width of a PTX type, or of one of its lanes if it is a pair."""
    return 8 if type_name[0] == "e" else int(re.findall(r"\d+", type_name)[0])


def letter(kind: str) -> str:
    """Return the letter of the register that holds an operand of this kind."""
    name = kind.partition(":")[0]
    return {8: "h", 16: "h", 32: "r", 64: "l"}[bits_of(name) * (1 + name.endswith("x2"))]


def vector(prefix: str, count: int, first: int = 0) -> str:
    """Spell `count` operands in braces, as in {$r2, $r3}."""
    return "{" + ", ".join(f"${prefix}{i}" for i in range(first, first + count)) + "}"


def simple(mnemonic: str, result: str, *inputs: str, tolerance: float = 0) -> Case:
    """Return the case of one instruction that takes registers and gives one."""
    operands = "".join(f", ${letter(kind)}{i}" for i, kind in enumerate(inputs))
    ptx = f"{mnemonic} ${letter(result).upper()}0{operands};"
    return Case(mnemonic, ptx, inputs, result, tolerance=tolerance)
