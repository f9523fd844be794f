"""The suite file, its cases, its lanes and its fingerprint."""
