"""Application builders, named for their `import_path` in the configs. All three take the same `ServingSettings`."""

from typing import Any

from mobility.serving.http.auth import AccessPolicy
from mobility.serving.replicas.deployments import build_application
from mobility.serving.settings import Role, ServingSettings


def _build_from_args(role: Role, args: dict[str, Any]) -> Any:
    settings = ServingSettings().replace_values(args, "args")
    return build_application(role, settings, AccessPolicy.from_settings(settings))


def routes(args: dict[str, Any]) -> Any:
    return _build_from_args("routes", args)


def recovery(args: dict[str, Any]) -> Any:
    return _build_from_args("recovery", args)


def destinations(args: dict[str, Any]) -> Any:
    return _build_from_args("destinations", args)
