"""Encoding pictures: GIF through Pillow, and MP4 through the ffmpeg of imageio-ffmpeg."""

import contextlib
import io
import itertools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxenvs.core import memory
from jaxenvs.core.errors import Error, MissingExtraError, import_extra
from jaxenvs.render.video_frames import Frames

_GIF_COLORS = 255  # One more marks the pixels that have not changed.
_GIF_SECONDS = 655  # The longest delay, in 16 bits of hundredths.


def _pillow() -> ModuleType:
    return import_extra("PIL.Image", "render")


def _encode_gif(frames: Frames, fps: float) -> bytes:
    # Pillow adds up the delays of equal frames, so it is given no more at once than a delay holds.
    piece = min(int(_GIF_SECONDS * fps), len(frames))
    what = f"A GIF of {len(frames):,} frames of {frames.width} by {frames.height} pixels"
    remedy = "Save an .mp4, or shrink the images: image[::2, ::2]."
    memory.check_fits(what, piece * frames.width * frames.height, remedy, host=True)
    pillow = _pillow()
    # Unlike Pillow's default, this method keeps small areas of a rare colour.
    method = pillow.Quantize.MAXCOVERAGE
    images = (pillow.fromarray(picture).quantize(_GIF_COLORS, method) for picture in frames)
    # Delays are whole hundredths of a second. Rounding the times, not the delays, keeps the pace.
    times = np.floor(np.arange(len(frames) + 1) * 100 / fps + 0.5).astype(int)
    delays = (10 * np.diff(times)).tolist()
    pieces = []
    for start in range(0, len(frames), piece):
        file = io.BytesIO()
        next(images).save(
            file,
            "GIF",
            save_all=True,
            append_images=itertools.islice(images, piece - 1),
            duration=delays[start : start + piece],
            **({"include_color_table": True} if start else {"loop": 0}),
        )
        data = file.getvalue()
        pieces.append(data[_gif_header_size(data) if start else 0 :].removesuffix(b";"))
    return b"".join([*pieces, b";"])


def _gif_header_size(data: bytes) -> int:
    """13 bytes and a palette, whose size is in the low bits of the eleventh."""
    return 13 + 3 * (2 << (data[10] & 7))


def _ffmpeg() -> str:
    try:
        return import_extra("imageio_ffmpeg", "render").get_ffmpeg_exe()
    except RuntimeError as error:
        raise MissingExtraError(f"An MP4 needs ffmpeg. {error} Or save a .gif.") from error


def _encode_mp4(frames: Frames, fps: float) -> bytes:
    # Browsers play only H.264 in yuv420p everywhere, and that needs even sides.
    padding = ((0, frames.height % 2), (0, frames.width % 2), (0, 0))
    size = f"{frames.width + frames.width % 2}x{frames.height + frames.height % 2}"
    options = (
        f"-v error -f rawvideo -pix_fmt rgb24 -s {size} -r {fps} -i - -c:v libx264 -crf 20 "
        "-preset veryfast -pix_fmt yuv420p -colorspace smpte170m -movflags +faststart"
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        path = Path(folder, "video.mp4")
        command = [_ffmpeg(), *options.split(), str(path)]
        # Not imageio_ffmpeg.write_frames, which does not report that ffmpeg failed.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process:
            for picture in frames:
                process.stdin.write(np.pad(picture, padding, "edge").tobytes())
        if process.wait():
            log.seek(0)
            raise Error(
                f"ffmpeg could not encode the video (exit code {process.returncode}): "
                f"{log.read().decode(errors='replace').strip()[-500:]} Try a .gif."
            )
        return path.read_bytes()


class Format(NamedTuple):
    """What a format needs installed, its encoder, and the fastest rate that players honour."""

    require: Callable[[], object]
    encode: Callable[[Frames, float], bytes]
    max_fps: int


FORMATS = {"gif": Format(_pillow, _encode_gif, 50), "mp4": Format(_ffmpeg, _encode_mp4, 240)}
