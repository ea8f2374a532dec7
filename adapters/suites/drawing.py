"""What other suites' renderers make, as RGB arrays."""

import io
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxenvs.core.errors import EnvError, MissingExtraError


def new_axes() -> tuple[Any, Any]:
    """A Matplotlib figure and its axes. It opens no window."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = FigureCanvasAgg(Figure((5, 5))).figure
    return figure, figure.add_subplot()


def pixels_of(figure: Any) -> UInt8[np.ndarray, "height width 3"]:
    """A Matplotlib figure's image. The figure is closed."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def rasterize(svg: str) -> UInt8[np.ndarray, "height width 3"]:
    """An SVG drawing's image, on white."""
    try:
        import cairosvg
        from PIL import Image
    except (ImportError, OSError) as error:
        raise MissingExtraError(
            f"This suite draws SVG, and turning that into an array needs CairoSVG ({error}). "
            "Install the system's Cairo library, and pip install cairosvg."
        ) from error
    png = cairosvg.svg2png(svg.encode(), background_color="white")
    return np.array(Image.open(io.BytesIO(png)).convert("RGB"))


def no_renderer(env: object) -> EnvError:
    """The refusal for an env that its suite cannot draw."""
    return EnvError(
        f"{type(env).__name__} has no renderer in its suite that gives an image. "
        "Draw it yourself, from envs.snapshot(state).env."
    )
