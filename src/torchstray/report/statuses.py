"""The exit statuses that do not depend on findings."""

import signal

UNUSABLE = 2
"""Wrong usage, unusable input, something that cannot be simulated, or a fault of ours."""
INTERRUPTED = 128 + signal.SIGINT
