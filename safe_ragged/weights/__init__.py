"""The experts' matrices, as they travel from a public function to a back end."""

from .projection import Format, Projection, check_projection

__all__ = ["Format", "Projection", "check_projection"]
