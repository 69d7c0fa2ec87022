import os
import sys

if not __package__:
    # Run by path, as under sudo, where the user's own site folder is not searched.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from bpfsee.cli import main

main()
