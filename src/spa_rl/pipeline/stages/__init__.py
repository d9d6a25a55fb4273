"""The stages' functions. Each takes its inputs from the run, and calls the layers below."""
