"""Adapters for other people's environments. Each adapter's name is a value of `tasks.environment`."""
