import sys

from spa_rl.manual import run_step

run_step(sys.argv.pop(1))
