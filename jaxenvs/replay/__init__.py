"""The storage under a replay buffer: a ring of rows for each env, and its episode index."""
