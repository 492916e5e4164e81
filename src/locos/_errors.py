"""Errors whose message is meant for the user."""


class LocosError(Exception):
    """A job could not be done. The command exits with status 1."""


class InputError(LocosError, ValueError):
    """The user's input is wrong. The command exits with status 2."""


class UnsupportedModelError(InputError):
    """The model cannot be measured correctly, so it is not measured at all."""
