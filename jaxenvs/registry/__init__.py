"""From ids and other sources to envs and batches."""
