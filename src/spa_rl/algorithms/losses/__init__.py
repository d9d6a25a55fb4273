"""The built-in losses. Each one's name is a value of `ppo.loss`."""
