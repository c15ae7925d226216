from kvbaton.server.cli import main

main()
