import sys

from rocke.cli import main

sys.exit(main())
