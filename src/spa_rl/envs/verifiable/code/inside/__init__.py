"""The code that runs inside the sandbox. It sees only this folder of spa-rl, so its imports are relative."""
