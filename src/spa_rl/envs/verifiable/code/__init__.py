"""The code reward: finding a reply's program, and testing it in a sandbox."""
