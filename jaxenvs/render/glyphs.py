"""A pen font for `Canvas.text`: the digits, and the few letters that the native envs show."""

import functools
import math

import numpy as np

from jaxenvs.core.errors import UsageError

ADVANCE = 0.86  # From one character to the next, in heights.

_Path = list[tuple[float, float]]


def _arc(x: float, y: float, half_width: float, half_height: float, start: int, end: int) -> _Path:
    """A part of an ellipse, between angles in degrees."""
    count = math.ceil(abs(end - start) / 24)
    angles = (math.radians(start + (end - start) * i / count) for i in range(count + 1))
    return [(x + half_width * math.cos(a), y + half_height * math.sin(a)) for a in angles]


# Drawn in a box 6 wide and 10 high, upwards from its lower left corner.
_GLYPHS: dict[str, list[_Path]] = {
    " ": [],
    "-": [[(1, 4.5), (5, 4.5)]],
    "+": [[(0.5, 4.5), (5.5, 4.5)], [(3, 2), (3, 7)]],
    ".": [[(3, 0), (3, 0.2)]],
    "0": [_arc(3, 5, 3, 5, 0, 360)],
    "1": [[(1, 8), (3.6, 10), (3.6, 0)]],
    "2": [[*_arc(3, 7.2, 2.8, 2.8, 165, -35), (0.2, 0), (6, 0)]],
    "3": [_arc(2.8, 7.6, 2.7, 2.4, 150, -90) + _arc(2.8, 2.6, 3, 2.6, 90, -155)],
    "4": [[(4.6, 0), (4.6, 10), (0, 3), (6.2, 3)]],
    "5": [[(5.4, 10), (1, 10), *_arc(2.8, 3.1, 3.1, 3.1, 135, -145)]],
    "6": [_arc(3, 3, 3, 3, 0, 360), _arc(4.6, 3.4, 4.6, 6.6, 90, 185)],
    "7": [[(0, 10), (6, 10), (2, 0)]],
    "8": [_arc(3, 7.7, 2.6, 2.3, 0, 360), _arc(3, 2.7, 3, 2.7, 0, 360)],
    "9": [_arc(3, 7, 3, 3, 0, 360), _arc(1.4, 6.6, 4.6, 6.6, -90, 5)],
    "A": [[(-0.5, 0), (3, 10), (6.5, 0)], [(0.7, 3), (5.3, 3)]],
    "B": [
        [(0, 0), (0, 10), *_arc(3, 7.7, 2.5, 2.3, 90, -90), (0, 5.4)],
        [*_arc(3.3, 2.7, 2.7, 2.7, 90, -90), (0, 0)],
    ],
    "G": [[*_arc(3.3, 5, 3.9, 5, 50, 320), (6.3, 4.6), (3.6, 4.6)]],
    "R": [[(0, 0), (0, 10), *_arc(3, 7.3, 2.7, 2.7, 90, -90), (0, 4.6)], [(3, 4.6), (6, 0)]],
    "Y": [[(-0.2, 10), (3, 4.6), (6.2, 10)], [(3, 4.6), (3, 0)]],
}


@functools.cache
def strokes(character: str) -> list[np.ndarray]:
    """The pen's paths, as points `[n, 2]` around the centre, in heights, with y downwards."""
    if character not in _GLYPHS:
        raise UsageError(f"The canvas cannot write {character!r}, only {''.join(_GLYPHS)!r}.")
    return [((np.array(path) - (3, 5)) / (10, -10)).astype("f") for path in _GLYPHS[character]]
