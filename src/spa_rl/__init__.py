"""Train and evaluate LLM agents on WebShop with stepwise progress attribution.

The public surface is the `spa-rl` command, its recipe keys and files, and the Gymnasium id
`spa_rl/WebShop-v0`. Every submodule is private: read it and change it, but expect names to move.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
