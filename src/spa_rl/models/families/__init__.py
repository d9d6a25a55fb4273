"""The built-in answers to "does this model take the fast path?". Each one's name is a value of `model.family`."""
