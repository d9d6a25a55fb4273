from spa_rl.cli import main

main()
