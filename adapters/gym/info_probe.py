from .probe import InfoProbe, collect_traits, probe  # noqa: F401
