"""`python -m opcase`."""

import sys

from opcase.cli.main import main

sys.exit(main())
