"""The cards that the simulator can stand for."""

from dataclasses import astuple, dataclass

from opkiln.core.errors import unknown_name


@dataclass(frozen=True)
class Card:
    """A card's limits, in the order of `Card` in include/opkiln_sim/abi.h."""

    arch: int
    processors: int
    threads_per_processor: int
    blocks_per_processor: int
    shared_kib_per_processor: int
    most_shared_kib: int  # for one block
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int

    def macro(self) -> str:
        """Return the compiler's flag that describes the card to simulated code."""
        return f"-DOKSIM_CARD={','.join(map(str, astuple(self)))}"


CARDS = {
    75: Card(75, 40, 1024, 16, 64, 64, 4, 1590, 5001, 256),  # T4
    80: Card(80, 108, 2048, 32, 164, 163, 40, 1410, 1215, 5120),  # A100
    86: Card(86, 82, 1536, 16, 100, 99, 6, 1695, 9751, 384),  # RTX 3090
    89: Card(89, 128, 1536, 24, 100, 99, 72, 2520, 10501, 384),  # RTX 4090
    90: Card(90, 132, 2048, 32, 228, 227, 50, 1980, 2619, 5120),  # H100 SXM
}
DEFAULT_ARCH = 80


def arch_named(name: str) -> int:
    """Turn a name such as sm_90 into 90. nvcc's sm_90a is the same card."""
    known = {f"sm_{arch}": arch for arch in CARDS}
    if (arch := {**known, "sm_90a": 90}.get(name.lower())) is None:
        raise unknown_name("architecture", name, known)
    return arch


def how_to_get(arch: int) -> str:
    """Tell a user whose code needs this architecture what to do."""
    enough = [each for each in CARDS if each >= arch]
    return f"pass --arch sm_{enough[0]}" if enough else "the simulator's newest card is sm_90"
