"""The built-in advantages. Each one's name is a value of `ppo.advantage`."""
