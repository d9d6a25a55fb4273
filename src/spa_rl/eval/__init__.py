"""Evaluation on test tasks, and the paired comparison."""
