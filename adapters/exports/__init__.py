"""Batches behind the interfaces of Gymnasium, PettingZoo and Stable-Baselines3."""
