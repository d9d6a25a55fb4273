"""Environments. Importing this package registers `spa_rl/WebShop-v0` and `spa_rl/ALFWorld-v0` with Gymnasium."""

import gymnasium

gymnasium.register("spa_rl/WebShop-v0", entry_point="spa_rl.envs.webshop.gym_env:WebShopGymEnv")
gymnasium.register("spa_rl/ALFWorld-v0", entry_point="spa_rl.envs.alfworld.gym_env:AlfWorldGymEnv")
