"""Invert a picture, turn it gray and halve it, on NumPy arrays.

Usage: python picture.py PICTURE NEW.png. It needs `pillow`.
"""

import sys
from pathlib import Path

import numpy
from PIL import Image

import opkiln as ok

source, destination = sys.argv[1:]
pixels = numpy.asarray(Image.open(source).convert("RGBA"))
gray = ok.rgb_to_grayscale(ok.invert_colors(pixels)[..., :3].astype(numpy.float32))
small = ok.max_pool2d(gray[None], 2)[0]
with Path(destination).open("xb") as file:
    Image.fromarray(small.round().astype(numpy.uint8)).save(file, "PNG")
