"""`spa-rl study`: variants of the training, over seeds, from one SFT model and one exploration."""
