"""The long-running processes: sweeper, workers, and the local stack that runs them."""
