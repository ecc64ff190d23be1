"""Errors caused by a user's input. Each message names the cause and the correction."""


class InputError(ValueError):
    """An invalid file, argument or setting."""


class AmbiguousValueError(InputError):
    """A value has several possible interpretations, and an option must select one."""


class CoordinateError(InputError):
    """Coordinates are swapped, offset, not in degrees, or outside the network's area."""


class EmptyResultError(InputError):
    """A job recovered or answered nothing, so it published no output."""


class LimitExceededError(InputError):
    """An input exceeds a documented limit."""


class ModelFormatError(InputError):
    """A stored model is missing, corrupt, of another kind, or of a newer format."""


class OutputError(InputError):
    """An output location cannot be written safely."""
