from selfrec.cli import main

main()
