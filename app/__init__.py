"""Restante: webhook and notification delivery that never loses a message."""
