# The trainers alone, for step 13. scripts/02_create_environments.sh makes it, and adds the pins and spa-rl with pip.
name: RL_train
channels: [conda-forge, nodefaults]
dependencies: [python=3.11, pip]
