from raysft.cli.main import main

main()
