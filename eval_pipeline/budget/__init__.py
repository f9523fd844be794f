"""Estimates what a suite's runs cost, and how to fit them to a monthly budget."""
