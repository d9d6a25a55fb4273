"""The rollout loop, and the engines that sample for it."""
