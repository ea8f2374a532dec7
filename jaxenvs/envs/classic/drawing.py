"""Pictures of the classic control tasks, in each task's own units."""

import copy
import functools
import math

import numpy as np

from jaxenvs.render.canvas import BLUE, GREEN, GREY, INK, MINT, MIST, ORANGE, RED, WHITE, Canvas

_HILL_HEIGHT = 0.2  # Drawn lower than `sin(3 x)`, so that the valley fits a wide frame.


def cartpole(x: float, theta: float, pole_length: float, x_limit: float) -> np.ndarray:
    """The cart on its track, between the marks that end an episode."""
    half_width = max(x_limit + 0.4, 1.4 * pole_length + 1.2)
    canvas = Canvas((-half_width, half_width), (-0.25 * half_width, 0.75 * half_width), 480)
    canvas.rect((0, -half_width / 2), (3 * half_width, half_width), MIST)
    canvas.line([(-half_width, 0), (half_width, 0)], 0.03, GREY)
    for mark in (-x_limit, x_limit):
        canvas.line([(mark, -0.14), (mark, 0)], 0.05, RED)
    pivot = np.array([x, 0.44])
    canvas.rect((x, 0.28), (0.76, 0.34), BLUE, rounding=0.07)
    for wheel in (x - 0.22, x + 0.22):
        _joint(canvas, (wheel, 0.115), 0.1)
    canvas.line([pivot, pivot + pole_length * _up(theta)], 0.1, ORANGE)
    _joint(canvas, pivot, 0.07)
    return canvas.image


def pendulum(theta: float) -> np.ndarray:
    """The rod, and a mark where it should stand."""
    canvas = copy.deepcopy(_dial())
    canvas.line([(0, 0), _up(-theta)], 0.11, BLUE)
    canvas.circle(_up(-theta), 0.16, ORANGE)
    _joint(canvas, (0, 0), 0.09)
    return canvas.image


def acrobot(theta1: float, theta2: float) -> np.ndarray:
    """The two links at unit length, as the goal measures them, and the line for the tip to pass."""
    canvas = Canvas((-2.3, 2.3), (-2.3, 2.3), 320)
    canvas.rect((0, 2), (5, 2), MINT)
    canvas.line([(-2.3, 1), (2.3, 1)], 0.03, GREEN)
    elbow = -_up(-theta1)
    tip = elbow - _up(-theta1 - theta2)
    canvas.line([(0, 0), elbow], 0.2, BLUE)
    canvas.line([elbow, tip], 0.2, ORANGE)
    for joint in ((0, 0), elbow):
        _joint(canvas, joint, 0.13)
    return canvas.image


def mountain_car(position: float, left: float, right: float, goal: float) -> np.ndarray:
    """The car in the valley between `left` and `right`, and a flag at the goal."""
    canvas = copy.deepcopy(_valley(left, right))
    foot = np.array([goal, _ground(goal)])
    canvas.polygon(foot + np.array([(0, 0.2), (0.11, 0.16), (0, 0.12)]), RED)
    canvas.line(foot + np.array([(0, 0), (0, 0.2)]), 0.011, INK)

    if not math.isfinite(position):
        return canvas.image
    up = _up(-math.atan(3 * _HILL_HEIGHT * math.cos(3 * position)))
    axes, base = np.array([(up[1], -up[0]), up]), np.array([position, _ground(position)])

    def on_car(*points: tuple[float, float]) -> np.ndarray:
        return base + np.array(points) @ axes

    cabin = on_car((-0.055, 0.07), (-0.035, 0.112), (0.02, 0.112), (0.05, 0.07))
    canvas.polygon(cabin, WHITE)
    canvas.line(cabin, 0.014, BLUE)
    canvas.line(on_car((-0.065, 0.055), (0.065, 0.055)), 0.052, BLUE)
    for wheel in on_car((-0.048, 0.028), (0.048, 0.028)):
        _joint(canvas, wheel, 0.025)
    return canvas.image


def _up(angle: float) -> np.ndarray:
    """The unit vector at a clockwise angle from upright."""
    angle %= math.tau  # An infinite angle becomes NaN, which the canvas leaves out.
    return np.array([math.sin(angle), math.cos(angle)])


def _joint(canvas: Canvas, center: np.ndarray | tuple[float, float], radius: float) -> None:
    canvas.circle(center, radius, INK)
    canvas.circle(center, 0.4 * radius, MIST)


def _ground(x: float) -> float:
    return _HILL_HEIGHT * math.sin(3 * x)


@functools.cache
def _dial() -> Canvas:
    canvas = Canvas((-1.35, 1.35), (-1.35, 1.35), 320)
    canvas.ring((0, 0), 1, 0.025, MIST)
    canvas.circle((0, 1), 0.22, MINT)
    canvas.ring((0, 1), 0.22, 0.02, GREEN)
    return canvas


@functools.lru_cache(maxsize=8)
def _valley(left: float, right: float) -> Canvas:
    edges = (left - 0.15, right + 0.15)
    canvas = Canvas(edges, (-0.45, 0.6), 480)
    road = [(x, _ground(x)) for x in np.linspace(edges[0] - 0.01, edges[1] + 0.01, 80)]
    canvas.polygon([*road, (road[-1][0], -1), (road[0][0], -1)], MINT)
    wall = left - 0.11
    canvas.line([(wall, _ground(wall)), (wall, _ground(wall) + 0.12)], 0.02, GREY)
    canvas.line(road, 0.012, GREEN)
    return canvas
