"""The HTTP APIs through which an agent program calls the model."""
