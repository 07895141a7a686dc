"""`python -m safe_ragged`, which is `safe-ragged`."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
