"""Drawing envs with NumPy, and making videos."""
