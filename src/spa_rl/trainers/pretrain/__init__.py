"""A tiny base model for recipes that name none."""
