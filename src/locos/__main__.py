from locos._cli.main import main

main()
