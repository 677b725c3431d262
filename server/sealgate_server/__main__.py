from sealgate_server.cli import main

main()
