"""Batches behind the interfaces of Gymnasium and Stable-Baselines3."""
