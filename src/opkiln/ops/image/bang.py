"""The BANG C variants of invert_colors and rgb_to_grayscale."""

from pathlib import Path

from opkiln.backends.bang.pointwise import over
from opkiln.core.registry import register_named
from opkiln.ops.image import pixel_loop

_FILE = Path(__file__).with_name("image.mlu")

register_named("invert_colors", bang=[over(pixel_loop("InvertColors"), _FILE, bits=True)])
register_named("rgb_to_grayscale", bang=[over(pixel_loop("Grayscale"), _FILE)])
register_named("rgb_to_grayscale_grad", bang=[over(pixel_loop("GrayscaleGrad"), _FILE)])
