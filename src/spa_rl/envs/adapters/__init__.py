"""Other people's environments. Each one's name is a value of `tasks.environment`."""
