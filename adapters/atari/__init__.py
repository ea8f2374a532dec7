"""Atari games as a host backend."""
