"""`Episode`, the renderer, and the readers and writers of records."""
