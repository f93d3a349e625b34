"""Use cases. Each checks its actor, scopes its queries, and commits its own work."""
