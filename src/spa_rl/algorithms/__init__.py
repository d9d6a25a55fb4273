"""Advantages, losses and reward shaping, as pure functions."""
