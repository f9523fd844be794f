"""Seeded simulations of the statistics, shared by the tests and the benchmarks."""
