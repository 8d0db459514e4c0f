"""What a plan may ask of each architecture, known without a device."""


def most_shared_bytes(arch: int) -> int:
    """Return the most shared memory that one block may have."""
    return {75: 64, 80: 163, 90: 227, 100: 227}.get(arch, 99) * 1024
