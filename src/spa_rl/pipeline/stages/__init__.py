"""Each stage takes its inputs from the run, and calls the layers below."""
