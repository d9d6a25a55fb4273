"""Model families, their forward passes, and the policy and the estimator built on them."""
