"""`save_video`: an episode, or a grid of envs, as a GIF or an MP4 that shows in a notebook."""

import base64
import dataclasses
import numbers
import os
from collections.abc import Iterable
from pathlib import Path

import numpy.typing as npt

from jaxenvs.core.errors import UsageError
from jaxenvs.render import video_formats
from jaxenvs.render.video_frames import Frames

_MIN_FPS = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Video:
    """An encoded video. As the last value of a notebook cell, it plays inline.

    Attributes:
        data: the bytes of the file.
        format: "gif" or "mp4".
        path: where it was saved, or None.
        num_frames: the number of steps shown.
        fps: steps a second.
    """

    data: bytes
    format: str
    path: Path | None
    num_frames: int
    fps: float

    def __repr__(self) -> str:
        name = self.format if self.path is None else repr(str(self.path))
        size = f"{len(self.data) / 1000:,.1f} kB"
        return f"Video({name}, {self.num_frames} frames at {self.fps:g} fps, {size})"

    def _repr_html_(self) -> str:
        # Embedded, so that the notebook still plays once it is shared or the file has moved.
        data, style = base64.b64encode(self.data).decode(), 'style="max-width: 100%"'
        if self.format == "gif":
            return f'<img src="data:image/gif;base64,{data}" alt="A video of envs" {style}>'
        options = f"controls autoplay loop muted {style}"
        return f'<video src="data:video/mp4;base64,{data}" {options}></video>'


def save_video(
    frames: Iterable[npt.ArrayLike], path: str | os.PathLike[str] | None = None, *, fps: float = 30
) -> Video:
    """Make a looping GIF or an MP4. It needs the `render` extra.

    Args:
        frames: for each step, a uint8 RGB image `[height, width, 3]`, as `render` gives. For a
            grid, each step is a sequence of such images, one for each env; they may differ in size.
        path: a file that ends in .gif or .mp4, replaced if it exists. None saves nothing, and
            gives a GIF to show.
        fps: steps a second, from 0.1; at most 50 for a GIF, and 240 for an MP4.

    Examples:
        >>> import numpy as np
        >>> save_video([np.full((8, 8, 3), shade, np.uint8) for shade in (0, 255)], fps=2)
        Video(gif, 2 frames at 2 fps, 0.1 kB)
    """
    target = check_video_path(path)
    kind = _format_of(target)
    check_fps(fps, target)
    pictures = Frames(frames)
    data = video_formats.FORMATS[kind].encode(pictures, float(fps))
    if target is not None:
        _write(target, data)
    return Video(data, kind, target, len(pictures), float(fps))


def check_fps(fps: float, path: str | os.PathLike[str] | None) -> None:
    """Refuse a pace that the format of a valid path cannot hold."""
    kind = _format_of(None if path is None else Path(path))
    max_fps = video_formats.FORMATS[kind].max_fps
    is_number = isinstance(fps, numbers.Real) and not isinstance(fps, bool)
    if not (is_number and _MIN_FPS <= fps <= max_fps):
        raise UsageError(
            f"fps must be a number from {_MIN_FPS} to {max_fps} for .{kind}, not {fps!r}. "
            "To play faster, leave out steps: frames[::2]."
        )


def check_video_path(path: str | os.PathLike[str] | None) -> Path | None:
    """Refuse a path that `save_video` could not write, before any frame is made."""
    if path is not None and not isinstance(path, str | os.PathLike):
        raise UsageError(f"A video's path must be a file name, such as 'out.gif', not {path!r}.")
    target = None if path is None else Path(path).expanduser()
    if target is not None:
        if _format_of(target) not in video_formats.FORMATS:
            raise UsageError(f"Cannot save the video as {str(target)!r}. End it in .gif or .mp4.")
        folder = target.parent
        if not os.path.isdir(folder):
            raise UsageError(f"The video's folder {str(folder)!r} does not exist. Create it first.")
        if os.path.isdir(target) or not os.access(folder, os.W_OK):
            problem = "is a folder" if os.path.isdir(target) else "is in a read-only folder"
            raise UsageError(f"The video's path {str(target)!r} {problem}. Choose another.")
    video_formats.FORMATS[_format_of(target)].require()
    return target


def _format_of(path: Path | None) -> str:
    return "gif" if path is None else path.suffix.lower().removeprefix(".")


def _write(path: Path, data: bytes) -> None:
    """Write beside the target and rename, so that a full disk spoils no earlier video."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {str(path)!r}: {error}. Choose another path.") from error
    finally:
        if os.path.exists(partial):
            partial.unlink()
