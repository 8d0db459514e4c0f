"""These are the cases' sizes. Each list goes from 1 past every usual vector, warp and tile size."""


def parse(text: str) -> list[tuple[int, ...]]:
    """Read sizes that are written as in "1x1 2x3"."""
    return [tuple(map(int, word.split("x"))) for word in text.split()]


LENGTHS = parse(
    "1 2 3 4 5 7 8 9 15 16 17 31 32 33 63 64 65 127 128 129 255 256 257 511 512 513 1023 1024 "
    "1025 2049 4096 4099 8195 33001 262147 1050627"
)
SIDES = parse("1 2 3 5 8 15 16 17 31 32 33 63 64 65 129 257 515")
RECTANGLES = parse(
    "1x1 2x1 2x3 5x3 1x33 8x16 17x15 32x32 31x65 64x33 1025x3 3x1025 128x64 130x257 515x259"
)
PRODUCTS = parse(
    "1x1x1 1x2x1 2x2x2 2x3x4 5x4x3 16x16x16 17x15x18 2x1031x3 31x33x9 32x32x32 33x31x35 65x17x63 "
    "64x64x64 130x66x133 128x128x128 259x35x261"
)
HALF_PRODUCTS = parse(
    "16x16x16 16x32x16 17x18x19 32x16x48 33x47x31 64x64x64 65x63x72 128x128x64 130x136x67"
)
FILTERS = parse(
    "1x1 2x1 2x2 5x3 33x4 64x33 257x2 258x3 300x300 1025x7 1300x257 2047x2047 2500x1025 4099x33 "
    "3100x2047 70001x5"
)
QUERIES = parse(
    "1x1x1 1x2x1 2x3x4 5x17x3 16x16x16 17x33x8 33x31x32 3x40x128 65x20x33 2x1031x8 64x64x64 "
    "130x129x16 260x70x4"
)
HEADS = parse("1x2x1 2x2x2 3x4x2 5x6x3 16x32x2 17x24x3 33x32x4 4x256x1 3x1024x16 65x64x1 130x16x2")
CAUSAL = parse("1x1 2x1 3x4 5x3 16x16 17x8 33x32 9x128 64x64 65x33 130x16 260x4")
POOLS = parse(
    "1x1x1x1x1x1x0 1x1x2x2x2x2x0 1x1x3x4x2x1x0 1x2x5x4x3x1x1 2x3x7x9x2x3x1 2x3x16x17x3x2x1 "
    "1x2x33x31x5x2x2 1x1x20x35x16x3x8 3x17x9x8x2x2x0 1x1x6x1024x3x2x1 2x4x65x66x3x2x1"
)
# These are fewer lengths, for problems whose solutions make many passes.
FEW_LENGTHS = parse("1 2 3 5 8 17 31 32 33 64 129 256 257 1023 1024 1025 2049 4099 33001")
BOXES = parse("1x1x1 1x2x3 3x2x1 2x3x5 4x4x4 9x8x7 5x33x17 33x5x9 3x7x130 40x41x42")
