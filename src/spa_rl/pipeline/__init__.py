"""The run's folder: the order of its stages, their fingerprints, resuming, and launching ranks."""
