"""A user's own agent program, as a source of tasks."""
