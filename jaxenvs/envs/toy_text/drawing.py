"""Pictures of the toy-text tasks. A tile is one unit wide, and rows count downwards."""

import copy
import functools

import numpy as np

from jaxenvs.render.canvas import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MINT,
    MIST,
    ORANGE,
    RED,
    SKY,
    WHITE,
    YELLOW,
    Canvas,
    Color,
)

Tile = tuple[int, int]

_MARGIN = 0.2
_STAND_COLORS = (RED, GREEN, YELLOW, BLUE)


def frozen_lake(tiles: tuple[str, ...], row: int, column: int) -> np.ndarray:
    """The lake, and a penguin on a tile."""
    canvas = copy.deepcopy(_lake(tiles))
    if tiles[row][column] == "H":
        canvas.ring((column, row), 0.36, 0.07, RED)
        _penguin(canvas, (row, column), size=0.6)
    else:
        _penguin(canvas, (row, column))
    return canvas.image


def cliff_walking(rows: int, columns: int, row: int, column: int) -> np.ndarray:
    """The meadow and its cliff, and a penguin on a tile."""
    canvas = copy.deepcopy(_meadow(rows, columns))
    _penguin(canvas, (row, column))
    return canvas.image


def taxi(
    size: int,
    stands: tuple[Tile, ...],
    walls: tuple[Tile, ...],
    tile: Tile,
    passenger: int,
    destination: int,
) -> np.ndarray:
    """The town, with walls east of the tiles `walls`, and a flag on the destination."""
    canvas = copy.deepcopy(_town(size, stands, walls))
    _flag(canvas, np.add(stands[destination], (-0.2, 0.25)), INK, size=0.6)
    at = np.array(tile[::-1], float)
    cabin = np.array([(-0.27, 0.1), (-0.17, -0.11), (0.13, -0.11), (0.26, 0.1)])
    canvas.line(at + cabin, 0.07, INK)
    canvas.polygon(at + cabin, SKY)
    if passenger == len(stands):
        canvas.circle(at + np.array((-0.02, 0.0)), 0.085, ORANGE)
    canvas.rect(at + np.array((-0.02, -0.17)), (0.16, 0.08), INK, rounding=0.02)
    canvas.rect(at + np.array((0, 0.19)), (0.8, 0.27), INK, rounding=0.09)
    canvas.rect(at + np.array((0, 0.19)), (0.74, 0.21), YELLOW, rounding=0.06)
    for wheel in at + np.array([(-0.21, 0.31), (0.21, 0.31)]):
        canvas.circle(wheel, 0.1, INK)
        canvas.circle(wheel, 0.04, MIST)
    if passenger < len(stands):
        row, column = stands[passenger]
        x = column if (row, column) != tile else column - 0.33
        y = row + 0.1 if (row, column) != tile else row + 0.15
        for color, grow in ((INK, 0.025), (ORANGE, 0)):
            canvas.rect((x, y + 0.1), (0.24 + 2 * grow, 0.28 + 2 * grow), color, 0.1 + grow)
            canvas.circle((x, y - 0.15), 0.09 + grow, color)
    return canvas.image


def blackjack(total: int, usable_ace: bool, showing: int, dealer_total: int | None) -> np.ndarray:
    """The dealer's side above, with a cross for a total past 21, and the player's below."""
    canvas = copy.deepcopy(_table())
    _card(canvas, -0.6, -0.85, "A" if showing == 1 else str(showing))
    if dealer_total is None:
        _card(canvas, 0.6, -0.85, None)
    elif dealer_total <= 21:
        _chip(canvas, 0.6, -0.85, str(dealer_total), INK)
    else:
        _chip(canvas, 0.6, -0.85, "", RED)
        for slope in (-0.17, 0.17):
            canvas.line([(0.43, -0.85 - slope), (0.77, -0.85 + slope)], 0.08, RED)
    _chip(canvas, 0.6 if usable_ace else 0, 0.95, str(total), RED if total > 21 else BLUE)
    if usable_ace:
        _card(canvas, -0.6, 0.95, "A")
    return canvas.image


def _grid(rows: int, columns: int, longest_side: int) -> Canvas:
    pixels = min(max(longest_side / (max(rows, columns) + 2 * _MARGIN), 6), 80)
    edge = 0.5 + _MARGIN
    width = round(pixels * (columns + 2 * _MARGIN))
    return Canvas((-edge, columns - 1 + edge), (rows - 1 + edge, -edge), width)


def _tile(canvas: Canvas, row: int, column: int, color: Color, opacity: float = 1.0) -> None:
    canvas.rect((column, row), (0.94, 0.94), color, rounding=0.1, opacity=opacity)


def _flag(canvas: Canvas, tile: np.ndarray | Tile, color: Color, size: float = 1.0) -> None:
    at = np.array(tile[::-1])
    canvas.polygon(at + size * np.array([(-0.15, -0.32), (0.3, -0.14), (-0.15, 0.04)]), color)
    canvas.line(at + size * np.array([(-0.15, -0.32), (-0.15, 0.32)]), 0.06 * size, INK)


def _penguin(canvas: Canvas, tile: Tile, size: float = 1.0) -> None:
    def at(x: float, y: float) -> tuple[float, float]:
        return tile[1] + size * x, tile[0] + size * y

    for side in (-1, 1):
        canvas.line([at(0.19 * side, -0.03), at(0.3 * side, 0.15)], 0.1 * size, INK)
    canvas.line([at(0, -0.13), at(0, 0.11)], 0.48 * size, INK)
    canvas.circle(at(0, 0.14), 0.165 * size, WHITE)
    for side in (-1, 1):
        canvas.line([at(0.07 * side, 0.34), at(0.17 * side, 0.34)], 0.08 * size, ORANGE)
        canvas.circle(at(0.09 * side, -0.18), 0.065 * size, WHITE)
        canvas.circle(at(0.08 * side, -0.175), 0.03 * size, INK)
    canvas.polygon([at(-0.07, -0.11), at(0.07, -0.11), at(0, -0.01)], ORANGE)


@functools.lru_cache(maxsize=8)
def _lake(tiles: tuple[str, ...]) -> Canvas:
    canvas = _grid(len(tiles), len(tiles[0]), 420)
    for row, letters in enumerate(tiles):
        for column, letter in enumerate(letters):
            _tile(canvas, row, column, {"S": MIST, "G": MINT}.get(letter, SKY))
            if letter == "H":
                canvas.circle((column, row), 0.39, WHITE)
                canvas.circle((column, row), 0.34, BLUE)
                canvas.circle((column, row), 0.24, INK, opacity=0.25)
            elif letter == "G":
                _flag(canvas, (row, column), GREEN)
    return canvas


@functools.cache
def _meadow(rows: int, columns: int) -> Canvas:
    canvas, last = _grid(rows, columns, 620), rows - 1
    for row, column in np.ndindex(last, columns):
        _tile(canvas, row, column, MINT)
    _tile(canvas, last, 0, MIST)
    _tile(canvas, last, columns - 1, MINT)
    _flag(canvas, (last, columns - 1), GREEN)
    canvas.rect(((columns - 1) / 2, last), (columns - 2.06, 0.94), INK, rounding=0.1)
    for column in range(1, columns - 1):
        for x, height in ((-0.2, 0.62), (0.2, 0.4)):
            rock = np.array([(x - 0.2, 0.47), (x, 0.47 - height), (x + 0.2, 0.47)])
            canvas.polygon(rock + np.array((column, last)), GREY)
    return canvas


@functools.cache
def _town(size: int, stands: tuple[Tile, ...], walls: tuple[Tile, ...]) -> Canvas:
    canvas = _grid(size, size, 400)
    for row, column in np.ndindex(size, size):
        _tile(canvas, row, column, MIST)
    for (row, column), color, letter in zip(stands, _STAND_COLORS, "RGYB", strict=True):
        _tile(canvas, row, column, color, opacity=0.7)
        canvas.text((column - 0.29, row - 0.28), letter, 0.2, WHITE)
    for row, column in walls:
        canvas.line([(column + 0.5, row - 0.5), (column + 0.5, row + 0.5)], 0.09, INK)
    corners = np.array([(0, 0), (size, 0), (size, size), (0, size), (0, 0)])
    canvas.line(corners - 0.5, 0.09, INK)
    return canvas


@functools.cache
def _table() -> Canvas:
    canvas = Canvas((-2, 2), (2, -2), 320)
    canvas.rect((0, 0), (3.8, 3.8), GREEN, rounding=0.3)
    canvas.line([(-1.5, 0.05), (1.5, 0.05)], 0.03, WHITE, opacity=0.5)
    return canvas


def _card(canvas: Canvas, x: float, y: float, face: str | None) -> None:
    canvas.rect((x + 0.03, y + 0.04), (0.95, 1.3), INK, rounding=0.1, opacity=0.25)
    canvas.rect((x, y), (0.95, 1.3), WHITE, rounding=0.1)
    if face is None:
        canvas.rect((x, y), (0.79, 1.14), RED, rounding=0.05)
        canvas.polygon([(x, y - 0.3), (x + 0.2, y), (x, y + 0.3), (x - 0.2, y)], WHITE, 0.8)
    else:
        canvas.text((x, y), face, 0.42)


def _chip(canvas: Canvas, x: float, y: float, label: str, color: Color) -> None:
    canvas.circle((x, y), 0.55, WHITE)
    canvas.ring((x, y), 0.55, 0.09, color)
    canvas.text((x, y), label, 0.38, color)
