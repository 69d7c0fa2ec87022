from bpfsee.cli import main

main()
