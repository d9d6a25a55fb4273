"""Tasks of one turn whose answers a program can check: maths, code, or a function of the user's."""
