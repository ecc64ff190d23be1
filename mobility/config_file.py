"""Reads a `--config` file. The command line imports this module at start-up, so its slow imports are deferred."""

from dataclasses import dataclass
from typing import Any

from mobility.errors import InputError


@dataclass(frozen=True)
class ConfigFile:
    name: str
    values: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> ConfigFile:
        """Raises InputError unless the file holds a YAML mapping.

        Scalars other than null stay text, which each option parses as it does its flag. YAML's own typing would turn
        `+10:00` into 600, `010` into 8 and `NO` into False.
        """
        import yaml

        from mobility.storage.locations import Location

        resolvers = {
            first_character: [(tag, pattern) for tag, pattern in pairs if tag.endswith((":null", ":merge"))]
            for first_character, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
        }
        loader = type("TextLoader", (yaml.SafeLoader,), {"yaml_implicit_resolvers": resolvers})
        try:
            values = yaml.load(Location.from_path(path).read_bytes(), loader) or {}
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} must hold `name: value` pairs.")
        return cls(path, values)
