"""Delivery of the outbox to notification channels."""
