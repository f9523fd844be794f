"""The triggers of runs, the task queue that retries failed runs, and liveness checks."""
