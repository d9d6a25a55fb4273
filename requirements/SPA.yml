# Every step of the manual can run here. scripts/02_create_environments.sh makes it, and adds the pins and spa-rl with pip.
name: SPA
channels: [conda-forge, nodefaults]
# The sandboxes need a newer bubblewrap than Ubuntu 22.04 has.
dependencies: [python=3.11, pip, bubblewrap>=0.7]
