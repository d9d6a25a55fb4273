"""Repairing a repository from a shell, graded by tests that the agent never sees."""
