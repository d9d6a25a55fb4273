"""What the trainers share: loading, batching, optimising and logging."""
