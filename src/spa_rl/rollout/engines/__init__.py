"""The built-in engines. Each one's name is a value of `rollout.engine`."""
