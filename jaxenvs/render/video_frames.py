"""Checking a video's images, and tiling each step's into one picture."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxenvs.core import memory, trees
from jaxenvs.core.errors import UsageError

MAX_SIDE = 8192
MAX_FRAMES = 1_000_000
_GAP = 6
_BEST_ASPECT = 1.6


class Frames:
    """Pictures of one size, one for each step. They are tiled on use, to save memory."""

    def __init__(self, frames: Iterable[npt.ArrayLike]) -> None:
        if not isinstance(frames, Iterable) or getattr(frames, "ndim", 4) < 4:
            raise UsageError(
                f"frames is {_describe(frames)}, but must hold an image for each step: "
                "[envs.render(state), ...]."
            )
        self._steps = _collect(frames)
        if not self._steps:
            raise UsageError("frames is empty, but a video needs at least one image.")
        count = len(self._steps[0])
        for t, images in enumerate(self._steps):
            if len(images) != count:
                raise UsageError(
                    f"frames[0] shows {count} envs, but frames[{t}] shows {len(images)}. "
                    "Repeat the last image of an env that has ended."
                )
        sizes = np.max([[image.shape[:2] for image in images] for images in self._steps], axis=0)
        self.height, self.width, self._centers = _lay_out(sizes)
        if max(self.height, self.width) > MAX_SIDE:
            raise UsageError(
                f"The video would be {self.width} by {self.height} pixels, and the limit is "
                f"{MAX_SIDE} a side. Show fewer envs, or shrink their images: image[::2, ::2]."
            )

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[np.ndarray]:
        for images in self._steps:
            picture = np.full((self.height, self.width, 3), 255, np.uint8)
            for image, (y, x) in zip(images, self._centers, strict=True):
                height, width, _ = image.shape
                top, left = y - height // 2, x - width // 2
                picture[top : top + height, left : left + width] = image
            yield picture


def _collect(frames: Iterable[npt.ArrayLike]) -> list[list[np.ndarray]]:
    # Whatever makes its images on demand may hand over the same buffer each time.
    copy = None if type(frames) in (list, tuple) or hasattr(frames, "ndim") else True
    steps, expected, held, checked = [], operator.length_hint(frames), 0, 0
    for t, step in enumerate(frames):
        if max(expected, t + 1) > MAX_FRAMES:
            raise UsageError(
                f"frames has over {MAX_FRAMES:,} steps, the limit for a video. Leave some out, "
                "or save several videos."
            )
        steps.append(_images(step, f"frames[{t}]", copy))
        held += memory.size_of(steps[-1]) if copy else 0
        if held > checked + 2**26:  # Twice that, so as to stop while there is still room.
            remedy = "Show fewer steps, or shrink their images: image[::2, ::2]."
            memory.check_fits(f"A video of over {t:,} such frames", 2 * held, remedy, host=True)
            checked = held
    return steps


def _images(step: Any, name: str, copy: bool | None) -> list[np.ndarray]:
    """One step's image, or its image for each env."""
    if getattr(step, "ndim", None) == 4 or isinstance(step, list | tuple):
        if not len(step):
            raise UsageError(f"{name} is empty, but must hold an image for each env.")
        return [_image(image, f"{name}[{index}]", copy) for index, image in enumerate(step)]
    return [_image(step, name, copy)]


def _image(value: object, name: str, copy: bool | None) -> np.ndarray:
    trees.check_concrete(value, "save_video")
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    image = np.array(value, copy=copy) if is_array else np.empty(0)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size or image.dtype != np.uint8:
        raise UsageError(
            f"{name} is {_describe(value)}, but an image must be uint8 [height, width, 3], as "
            "render gives. Scale floats to 0-255 and cast them, and repeat a grey channel."
        )
    return image


def _describe(value: object) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}{list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _lay_out(sizes: np.ndarray) -> tuple[int, int, list[tuple[int, int]]]:
    """The grid's height and width, and each env's centre, from each env's height and width."""

    def tracks(columns: int) -> tuple[np.ndarray, np.ndarray]:
        cells = np.pad(sizes, ((0, -len(sizes) % columns), (0, 0))).reshape(-1, columns, 2)
        return cells[..., 0].max(axis=1), cells[..., 1].max(axis=0)

    def badness(columns: int) -> float:
        height, width = (float(track.sum()) for track in tracks(columns))
        # Empty space counts for more than an odd shape.
        return 4 * math.log(height * width) + abs(math.log(width / height / _BEST_ASPECT))

    columns = min(range(1, min(len(sizes), 64) + 1), key=badness)
    heights, widths = tracks(columns)
    ys, xs = (np.cumsum(t + _GAP) - _GAP - t + t // 2 for t in (heights, widths))
    centers = [(int(ys[i // columns]), int(xs[i % columns])) for i in range(len(sizes))]
    return int((heights + _GAP).sum()) - _GAP, int((widths + _GAP).sum()) - _GAP, centers
