"""The built-in credit methods. Each one's name is a value of `rewards.credit`."""
