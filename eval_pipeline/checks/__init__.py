"""Mechanical checks of an answer, one class for each check type."""
