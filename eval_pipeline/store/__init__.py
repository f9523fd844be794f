"""Runs, scores and events in SQLite or Postgres."""
