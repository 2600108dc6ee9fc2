from kvcluster.cli.main import main

main()
