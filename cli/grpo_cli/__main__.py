from grpo_cli.main import main

main()
