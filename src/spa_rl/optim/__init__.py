"""The optimizer step, sharding and checkpoints."""
