"""Batches: bookkeeping and guards for every backend, and the native backend."""
