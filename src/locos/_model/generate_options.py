"""The options in force in a user's call of `generate`."""

from typing import Any


def options_in_force(model: Any, generation_config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The call's keywords come first, then its own config, then the model's."""
    own = getattr(generation_config, "__dict__", {})
    chosen = {name: value for name, value in own.items() if value is not None}
    return vars(model.generation_config) | chosen | given
