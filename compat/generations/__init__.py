"""What differs between upstream's releases, in one file for each. `release` and `ragged` hold what they share."""

from .may2026 import May2026
from .triton35 import Triton35
from .triton36 import Triton36
from .triton37 import Triton37
from .triton38 import Triton38

RELEASES = (Triton38, May2026, Triton37, Triton36, Triton35)
"""The newest first, because a release keeps the marks of earlier ones."""
