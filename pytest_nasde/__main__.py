import sys

from pytest_nasde.cli import main

sys.exit(main())
