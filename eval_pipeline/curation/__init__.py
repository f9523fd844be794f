"""Maintenance of a suite's cases and judge: selection, health, calibration and import."""
