"""Splitting an episode's outcome over its turns."""
