"""Writing and reading Minari datasets."""
