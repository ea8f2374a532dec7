"""Gymnasium envs, and envs with Gym's old API, as a host backend."""
