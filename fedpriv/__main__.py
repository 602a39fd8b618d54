from fedpriv.cli.main import main

main()
