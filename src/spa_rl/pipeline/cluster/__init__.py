"""A run on several nodes. Node 0 runs the pipeline, and the other nodes carry out its orders."""
