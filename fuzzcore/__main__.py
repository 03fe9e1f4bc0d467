from fuzzcore.cli.main import main

main()
