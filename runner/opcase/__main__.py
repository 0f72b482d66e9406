import sys

from opcase.cli.main import main

sys.exit(main())
