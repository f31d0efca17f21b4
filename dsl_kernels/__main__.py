"""`python -m dsl_kernels` is the `dsl-kernels` command."""

import sys

from dsl_kernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
