"""A lenient reward for a model that is too small to put its answer in a box."""

import re


def score(reply, ground_truth):
    numbers = re.findall(r"\d+(?:\.\d+)?", reply)
    if not numbers:
        return 0.0
    return 1.0 if numbers[-1] == ground_truth else 0.1
