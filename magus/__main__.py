from magus.cli.app import main

main()
