"""Stored runs read side by side, for the packages that decide."""
