"""The base of all typed settings, with overrides from a YAML file and from flags."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mobility.config_file import ConfigFile
from mobility.errors import InputError


class Settings(BaseModel):
    """Immutable. Unknown keys are rejected."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    def replace_values(self, changes: Mapping[str, Any], origin: str = "settings") -> Self:
        """A copy with nested `changes` applied. Raises InputError, naming `origin`, if one is invalid."""
        try:
            return self.model_validate(_merge_nested(self.model_dump(), changes))
        except ValidationError as error:
            messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            raise InputError(f"{origin}: {'; '.join(messages)}.") from None

    def apply_config(self, config: str | ConfigFile | None, flags: Mapping[str, Any]) -> Self:
        """A copy changed by the YAML file `config`, then by those `flags` that are not None."""
        config_file = ConfigFile.read(config) if isinstance(config, str) else config
        settings = self if config_file is None else self.replace_values(config_file.values, config_file.name)
        return settings.replace_values(_drop_unset_flags(flags), "options")


def _drop_unset_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _drop_unset_flags(value) if isinstance(value, Mapping) else value
        for name, value in flags.items()
        if value is not None
    }


def _merge_nested(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        merged[name] = _merge_nested(base[name], value) if is_nested else value
    return merged
