"""Errors, files, processes, the console and ranks."""
