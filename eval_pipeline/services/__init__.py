"""Use cases and queries, shared by the command line, the Python API and Dagster."""
