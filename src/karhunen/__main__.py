"""`python -m karhunen`."""

import sys

from karhunen.cli import main

sys.exit(main())
