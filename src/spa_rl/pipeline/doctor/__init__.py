"""The doctor, which says what a recipe will need and whether this machine has it."""
