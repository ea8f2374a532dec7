"""Batches: bookkeeping, guards and checkpoints for every backend, and the native backend."""
