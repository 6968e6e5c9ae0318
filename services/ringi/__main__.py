from ringi.cli import main

main()
