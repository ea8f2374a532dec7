"""A small anti-aliased canvas, in NumPy alone, so that every native env renders headless.

A shape is painted from each nearby pixel's distance to its edge, which gives smooth edges with no
supersampling, and costs nothing outside the shape's bounding box.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxenvs.render.glyphs import ADVANCE, strokes

Color = tuple[int, int, int]
Points: TypeAlias = npt.ArrayLike | Sequence[Any]  # An x and a y, or a row of them for each point.

PAPER: Color = (250, 248, 243)
WHITE: Color = (255, 255, 255)
MIST: Color = (229, 226, 218)
GREY: Color = (160, 164, 171)
INK: Color = (47, 54, 66)
BLUE: Color = (66, 126, 196)
SKY: Color = (212, 232, 244)
GREEN: Color = (72, 160, 116)
MINT: Color = (208, 230, 205)
YELLOW: Color = (244, 191, 66)
ORANGE: Color = (234, 134, 68)
RED: Color = (214, 80, 76)

_Distance = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Canvas:
    """An RGB image of a part of the world. Points, sizes and widths are all in world units.

    Args:
        x: the world's coordinates at the left and right edges.
        y: those at the bottom and top edges. Give `(rows, 0)` to count downwards, as in a grid.
        width: in pixels. The height follows, so that circles are round.
        background: the colour to start from.

    Attributes:
        image: the picture so far, uint8 `[height, width, 3]`.

    Examples:
        >>> canvas = Canvas(x=(-2, 2), y=(-1, 1), width=40)
        >>> canvas.circle((1, 0.5), 0.3, RED)
        >>> canvas.image.shape, canvas.image[5, 30].tolist()
        ((20, 40, 3), [214, 80, 76])
    """

    def __init__(
        self,
        x: tuple[float, float],
        y: tuple[float, float],
        width: int = 480,
        background: Color = PAPER,
    ) -> None:
        (left, right), (bottom, top) = map(float, x), map(float, y)
        self._scale = width / abs(right - left)
        self._corner = np.array([left, top])
        self._stretch = self._scale * np.sign([right - left, bottom - top])
        height = max(round(self._scale * abs(top - bottom)), 1)
        self.image = np.tile(np.full((width, 3), background, np.uint8), (height, 1, 1))

    def circle(
        self, center: Points, radius: SupportsFloat, color: Color, opacity: float = 1.0
    ) -> None:
        """A disc."""
        self.line([center, center], 2 * float(radius), color, opacity)

    def ring(
        self, center: Points, radius: SupportsFloat, width: SupportsFloat, color: Color
    ) -> None:
        """A circle's outline."""
        point, size, half = self._pixels(center), self._length(radius), self._length(width) / 2

        def distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return abs(np.hypot(x - point[0], y - point[1]) - size) - half

        self._paint(point[None], size + half, distance, color)

    def rect(
        self,
        center: Points,
        size: Points,
        color: Color,
        rounding: float = 0.0,
        opacity: float = 1.0,
    ) -> None:
        """An upright rectangle of `size = (width, height)`, with corners of radius `rounding`."""
        point, half = self._pixels(center), np.asarray(size, np.float32) * (self._scale / 2)
        radius = min(self._length(rounding), *half)

        def distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            dx, dy = abs(x - point[0]) - half[0] + radius, abs(y - point[1]) - half[1] + radius
            outside = np.sqrt(np.maximum(dx, 0) ** 2 + np.maximum(dy, 0) ** 2)
            return outside + np.minimum(np.maximum(dx, dy), 0) - radius

        self._paint(np.stack([point - half, point + half]), 0, distance, color, opacity)

    def line(
        self, points: Points, width: SupportsFloat, color: Color, opacity: float = 1.0
    ) -> None:
        """A line through two or more points, with round ends and joints."""
        self._stroke(self._pixels(points), self._length(width), color, opacity)

    def polygon(self, points: Points, color: Color, opacity: float = 1.0) -> None:
        """A filled polygon, convex or not."""
        corners = self._pixels(points)
        outline = np.concatenate([corners, corners[:1]])

        def distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            inside = np.zeros((y.size, x.size), bool)
            for (x0, y0), (x1, y1) in itertools.pairwise(outline):
                if y0 != y1:  # A ray from inside crosses the outline an odd number of times.
                    inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
            to_outline = _distance_to_path(x, y, outline, reach=1)
            return np.where(inside, -to_outline, to_outline)

        self._paint(corners, 0, distance, color, opacity)

    def text(self, center: Points, text: object, height: SupportsFloat, color: Color = INK) -> None:
        """Upright text: digits, spaces and the few other characters of `glyphs.strokes`."""
        text, size = str(text), self._length(height)
        for position, character in enumerate(text):
            offset = np.array([(position - (len(text) - 1) / 2) * ADVANCE, 0], np.float32)
            for path in strokes(character):
                self._stroke(self._pixels(center) + size * (path + offset), 0.16 * size, color)

    def _pixels(self, points: Points) -> np.ndarray:
        # Far points are pulled in, so that a diverged state overflows nothing.
        pixels = (np.asarray(points, float) - self._corner) * self._stretch
        return np.clip(pixels, -1e6, 1e6).astype(np.float32)

    def _length(self, length: SupportsFloat) -> float:
        return float(length) * self._scale

    def _stroke(self, path: np.ndarray, width: float, color: Color, opacity: float = 1.0) -> None:
        def distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return _distance_to_path(x, y, path, reach=width / 2 + 1) - width / 2

        self._paint(path, width / 2, distance, color, opacity)

    def _paint(
        self,
        points: np.ndarray,
        margin: float,
        distance: _Distance,
        color: Color,
        opacity: float = 1,
    ) -> None:
        """Blend in a shape that lies within `margin` of the points' bounding box."""
        if not (np.isfinite(points).all() and math.isfinite(margin)):
            return  # A NaN state shows as a missing part.
        height, width, _ = self.image.shape
        (left, top), (right, bottom) = points.min(0) - margin - 1, points.max(0) + margin + 1
        rows, columns = _span(top, bottom, height), _span(left, right, width)
        window = self.image[rows, columns]
        if window.size:
            x = np.arange(columns.start, columns.stop, dtype=np.float32) + 0.5
            y = np.arange(rows.start, rows.stop, dtype=np.float32) + 0.5
            cover = np.clip(0.5 - distance(x[None], y[:, None]), 0, 1) * float(opacity)
            for channel, value in enumerate(color):  # NumPy is slow over a last axis of 3.
                old = window[..., channel].astype(np.float32)
                window[..., channel] = old + cover * (value - old) + 0.5


def _span(start: float, end: float, size: int) -> slice:
    return slice(min(max(math.floor(start), 0), size), min(max(math.ceil(end), 0), size))


def _distance_to_path(x: np.ndarray, y: np.ndarray, path: np.ndarray, reach: float) -> np.ndarray:
    """From a row of `x` and a column of `y` to the nearest segment, capped at `reach`."""
    nearest = np.full((y.size, x.size), reach**2, np.float32)
    left, top = float(x[0, 0]), float(y[0, 0])
    for (x0, y0), (x1, y1) in itertools.pairwise(path.tolist()):
        columns = _span(min(x0, x1) - reach - left, max(x0, x1) + reach - left + 1, x.size)
        rows = _span(min(y0, y1) - reach - top, max(y0, y1) + reach - top + 1, y.size)
        dx, dy, run, rise = x[:, columns] - x0, y[rows] - y0, x1 - x0, y1 - y0
        along = ((dx * run + dy * rise) / max(run**2 + rise**2, 1e-12)).clip(0, 1)
        window = nearest[rows, columns]
        np.minimum(window, (dx - along * run) ** 2 + (dy - along * rise) ** 2, out=window)
    return np.sqrt(nearest)
