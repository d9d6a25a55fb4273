#!/usr/bin/env bash
# Steps 7 and 14: evaluate MODEL_PATH on the test tasks, into SAVE_PATH.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/settings.sh"

exec python -m spa_rl.manual evaluate "$@"
