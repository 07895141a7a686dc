"""Triton 3.8 and later: the MX scales of a result can be swizzled, so `matmul` leaves them in their wrapper."""

from __future__ import annotations

from typing import Any

from .may2026 import May2026, complete_config


class Triton38(May2026):
    title = "with ragged metadata and `matmul` (Triton 3.8 or later)"
    mark = "matmul", "Y_MX_SCALE_LAYOUT"

    def update_config(self, config: Any, epilogue: Any) -> None:
        complete_config(config, epilogue)
