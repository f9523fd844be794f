"""Calls to model providers.

`model.py` is the client. It sends a call through `retries.py` (retries and backoff),
`rate_limiter.py` and the vendor's adapter. `errors.py` decides which failures are retried.
"""
