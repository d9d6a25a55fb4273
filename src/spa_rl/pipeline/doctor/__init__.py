"""What a recipe will need, and whether this machine has it."""
