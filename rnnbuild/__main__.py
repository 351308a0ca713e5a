from rnnbuild.cli import main

main()
