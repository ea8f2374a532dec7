from .stepper import PROBE_ROW as SPARE, notify  # noqa: F401, I001  # fmt: skip
