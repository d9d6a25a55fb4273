"""Recipes: their keys, a module for each section, and how one is read."""
