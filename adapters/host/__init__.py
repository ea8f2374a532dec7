"""Envs that run outside XLA: callbacks, infos, pools and workers. It knows no env library."""
