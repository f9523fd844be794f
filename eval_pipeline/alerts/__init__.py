"""Decides whether a finished run pages, and queues the message. `notifications/` sends it."""
