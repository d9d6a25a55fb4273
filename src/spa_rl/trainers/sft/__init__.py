"""Supervised fine-tuning on expert episodes."""
