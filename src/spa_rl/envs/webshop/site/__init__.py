"""`spa-rl shop serve`: pages for people, and a JSON API for agents."""
