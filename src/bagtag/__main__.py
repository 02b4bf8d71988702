from bagtag.cli import main

main()
