from cachewall.cli.main import main

main()
