"""Production traffic: its sources, the daily sample, and the scoring of recorded answers."""
