"""The contracts and data types. Nothing here imports the rest of jaxenvs."""
