"""Executes one run: schedules draws, generates, checks, judges, limits spend, writes results."""
