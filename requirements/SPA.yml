# Every step of the manual can run here. scripts/02_create_environments.sh makes it, and adds the pins and spa-rl with pip.
name: SPA
channels: [conda-forge, nodefaults]
dependencies: [python=3.11, pip]
