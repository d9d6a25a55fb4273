"""Environments. Importing this package registers `spa_rl/WebShop-v0` with Gymnasium."""

import gymnasium

gymnasium.register("spa_rl/WebShop-v0", entry_point="spa_rl.envs.webshop.gym_env:WebShopGymEnv")
