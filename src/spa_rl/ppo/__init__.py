"""PPO over turns."""
