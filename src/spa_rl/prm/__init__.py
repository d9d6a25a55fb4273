"""The progress estimator (PRM), and the step rewards made from it."""
