"""`python -m onepass`."""

import sys

from onepass._cli import main

sys.exit(main())
