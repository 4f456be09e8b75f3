from ullage.cli.main import main

main()
