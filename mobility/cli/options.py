"""Options that several commands share."""

import inspect
from collections.abc import Callable
from configparser import ConfigParser
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import wraps
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import CallbackParam, Context, Option

from mobility.config_file import ConfigFile
from mobility.errors import InputError
from mobility.network.profiles import ProfileName

if TYPE_CHECKING:
    from mobility.runtime.session import ComputeOptions
    from mobility.settings import Settings
    from mobility.tables.options import Input


def _apply_config_flags(context: Context, option: CallbackParam, config: ConfigFile | None) -> ConfigFile | None:
    """Sets the command's defaults from the keys of `config` that name flags. Returns the other keys: the settings."""
    if config is None:
        return None
    parameters = {parameter.name: parameter for parameter in context.command.params if parameter.name != option.name}
    # A key is spelled as its flag is, and may be the negative form, such as `month-first`.
    negated_parameters = {
        flag.lstrip("-").replace("-", "_"): parameter
        for parameter in parameters.values()
        for flag in parameter.secondary_opts
    }
    parameters |= {
        flag.lstrip("-").replace("-", "_"): parameter for parameter in parameters.values() for flag in parameter.opts
    }
    flags, settings = dict[Any, Any](), {}
    for key, value in config.values.items():
        name = str(key).replace("-", "_")
        if name == "columns" and isinstance(value, dict):
            value = [f"{column}={input_column}" for column, input_column in value.items()]
        if name in negated_parameters and value is not None:
            is_set = ConfigParser.BOOLEAN_STATES.get(str(value).lower())
            flags[negated_parameters[name].name] = value if is_set is None else not is_set
        elif name not in parameters or isinstance(value, dict):
            settings[key] = value
        elif parameters[name].multiple and value is not None:
            flags[parameters[name].name] = value if isinstance(value, list) else [value]
        elif value is not None:
            flags[parameters[name].name] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    context.default_map = {**(context.default_map or {}), **flags}
    return replace(config, values=settings)


def _apply_flags_only_config(context: Context, option: CallbackParam, config: ConfigFile | None) -> None:
    remaining_config = _apply_config_flags(context, option, config)
    if remaining_config is not None and remaining_config.values:
        raise InputError(
            f"{remaining_config.name}: {', '.join(map(str, remaining_config.values))}: no such option. See --help."
        )


def _build_config_option(description: str, callback: Callable[..., Any]) -> Any:
    help_text = f"{description} The command line takes precedence."
    return Option(metavar="FILE.yaml", parser=ConfigFile.read, callback=callback, is_eager=True, description=help_text)


Config = Annotated[ConfigFile | None, _build_config_option("Settings, and any of these options.", _apply_config_flags)]
# For a command that has no settings.
FlagsOnlyConfig = Annotated[ConfigFile | None, _build_config_option("Any of these options.", _apply_flags_only_config)]
Address = Annotated[
    str | None, Option(description="The Ray cluster to use. Default: RAY_ADDRESS, else an embedded Ray.")
]
Workers = Annotated[
    int | None, Option(ge=1, description="The number of Ray workers. With this option, Ray is always used.")
]
Gpus = Annotated[float | None, Option(ge=0, description="GPUs for each worker. Default: one, if there are enough.")]
Epochs = Annotated[int | None, Option(ge=1, description="The maximum number of epochs.")]
Seed = Annotated[int | None, Option(ge=0, description="The random seed. Equal seeds give equal results.")]
GeoTableOutput = Annotated[
    str, Option(description="A .parquet, .csv or .geojson file, a .delta table, or else a directory of Parquet files.")
]
TableOutput = Annotated[
    str, Option(description="A .parquet or .csv file, a .delta table, or else a directory of Parquet files.")
]
ProfileOption = Annotated[
    ProfileName | None,
    Option(description="Selects ways, directions and speeds. Default: the profile that the network records, else car."),
]
NETWORK_HELP = "The road network: an OpenStreetMap, GraphML or GIS file, or a directory with `nodes` and `edges`."


@dataclass(frozen=True)
class TrainingFlags:
    """The options of both `train` commands."""

    epochs: Epochs = None
    seed: Seed = None
    config: Config = None
    workers: Workers = None
    gpus: Gpus = None
    address: Address = None
    tensorboard: Annotated[
        str | None, Option(metavar="DIRECTORY", description="Write the losses and metrics here, for TensorBoard.")
    ] = None
    mlflow: Annotated[
        str | None, Option(metavar="URI", description="Log the losses and metrics to this MLflow tracking server.")
    ] = None

    def build_settings[SettingsType: Settings](self, preset: SettingsType, flags: dict[str, Any]) -> SettingsType:
        return preset.apply_config(self.config, {**flags, "loop": {"epochs": self.epochs, "seed": self.seed}})

    @property
    def compute(self) -> ComputeOptions:
        from mobility.runtime.session import ComputeOptions

        return ComputeOptions(self.address, self.workers, self.gpus, self.tensorboard, self.mlflow)


def _build_read_option(help_text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, description=help_text, metavar=metavar, rich_help_panel="Reading the input")


@dataclass(frozen=True)
class ReadFlags:
    """The command-line form of `ReadOptions`."""

    columns: Annotated[
        str | None,
        _build_read_option(
            "Column names, as in lat=Breite,lon=Laenge, or all columns of a file with no header: lat,lon,_,time."
        ),
    ] = None
    zone: Annotated[
        str | None, _build_read_option("The local time zone, such as Europe/Lisbon. Zoneless times are read in it.")
    ] = None
    day_first: Annotated[
        bool | None,
        _build_read_option("The field order of ambiguous dates such as 01/02/2024.", "--day-first/--month-first"),
    ] = None
    encoding: Annotated[str | None, _build_read_option("Such as utf-16, cp1252 or gb18030. Default: UTF-8.")] = None
    datum: Annotated[Literal["wgs84", "gcj02"], _build_read_option("Coordinates from China are often gcj02.")] = "wgs84"
    interval_s: Annotated[
        float | None, _build_read_option("Seconds between the points of a GPS line. Default: 15 in a POLYLINE.")
    ] = None
    time_format: Annotated[
        str | None, _build_read_option("strptime codes such as '%d.%m.%Y %H:%M', or a unit: s, ms, us, ns or excel.")
    ] = None
    decimal: Annotated[str | None, _build_read_option("The decimal mark, . or , for numbers such as 1,234.")] = None
    layer: Annotated[str | None, _build_read_option("The GeoPackage layer or the sheet to read.")] = None
    text_ids: Annotated[bool, _build_read_option("Read every id as text.", "--text-ids")] = False

    def build_input(self, path: str) -> Input:
        """Attaches these options to `path`: the command's main table, or another with the same columns."""
        from mobility.storage.locations import Location
        from mobility.tables.options import ReadOptions, attach_options, parse_columns

        values = asdict(self)
        return attach_options(Location.from_path(path), ReadOptions(*parse_columns(values.pop("columns")), **values))

    def build_other_input(self, path: str | None) -> Input | None:
        """For a table with another schema, to which `columns` does not apply."""
        return None if path is None else replace(self, columns=None).build_input(path)

    def build_optional_input(self, path: str | None) -> Input | None:
        return None if path is None else self.build_input(path)


def expand_option_groups(*, exclude: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces each dataclass parameter of a command with one option for each field that is not in `exclude`."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        command_parameters = inspect.signature(command).parameters
        groups = {
            name: [
                parameter
                for parameter in inspect.signature(group.annotation).parameters.values()
                if parameter.name not in exclude
            ]
            for name, group in command_parameters.items()
            if isinstance(group.annotation, type) and is_dataclass(group.annotation)
        }

        @wraps(command)
        def call_command(**arguments: Any) -> None:
            for name, options in groups.items():
                arguments[name] = command_parameters[name].annotation(
                    **{option.name: arguments.pop(option.name) for option in options}
                )
            command(**arguments)

        parameters = [
            *(parameter for name, parameter in command_parameters.items() if name not in groups),
            *chain(*groups.values()),
        ]
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate_command
