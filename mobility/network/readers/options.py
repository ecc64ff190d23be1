"""The options of `read_network` that describe its input."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mobility.errors import InputError
from mobility.network.profiles import Profile


@dataclass(frozen=True)
class NetworkOptions:
    """`read_network` documents each field."""

    # None keeps every row of a layer, whatever its class and access tags.
    profile: Profile | None
    directed: bool | None = None
    oneway: str | None = None
    backward: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    crs: str | None = None
    layer: str | None = None

    @property
    def declares_directions(self) -> bool:
        return self.directed is not None or bool(self.oneway or self.backward)

    def reject_unsupported(self, origin: str, *supported: str) -> None:
        """Raises InputError if an option is set that is neither `profile` nor in `supported`."""
        for name, value in vars(self).items():
            if name not in ("profile", *supported) and value not in (None, {}):
                raise InputError(f"`{name}` is for GIS layers and graphs, and does not apply to {origin}. Omit it.")


def format_option_hint(keyword: str, flag: str) -> str:
    return f"pass `{keyword}` to `read_network`, or convert the file once with `mobility network convert {flag}`"
