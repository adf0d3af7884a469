"""Exit codes, which users' scripts rely on."""

EXIT_OK = 0
EXIT_ERROR = 1
EXIT_BAD_INPUT = 2
EXIT_FAILED = 3
EXIT_INCONCLUSIVE = 4
