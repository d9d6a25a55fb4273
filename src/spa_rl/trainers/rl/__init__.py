"""PPO and its relatives, over turns."""
