"""ALFWorld (Shridhar et al., 2021): household tasks as text, played from the official game files by our own engine."""
