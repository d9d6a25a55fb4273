"""What runs in the sandbox. It sees no more of spa-rl than this folder, so its imports are relative."""
