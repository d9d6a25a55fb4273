"""The maths reward: finding a reply's answer, and comparing it with the truth."""
