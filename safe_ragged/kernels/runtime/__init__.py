"""How a kernel is launched, and how a call is replayed with little host time."""
