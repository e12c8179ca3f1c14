"""`python -m setpoint`, the same as the `setpoint` command."""

import sys

from setpoint.cli import main

if __name__ == "__main__":
    sys.exit(main())
