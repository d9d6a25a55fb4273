"""The training loops. They take a recipe and episodes, and know nothing of a run's folder."""
