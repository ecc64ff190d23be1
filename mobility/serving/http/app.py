"""The FastAPI application. Every replica runs all of it, so a replica's own port has the same access control."""

import copy
import re
from collections.abc import Mapping
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles

from mobility.errors import InputError
from mobility.serving.endpoints.traffic import DeletionOptions, ListingOptions
from mobility.serving.http import schemas
from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.messages import (
    ARROW_MEDIA_TYPE,
    BINARY_MEDIA_TYPE,
    FILE_SUFFIXES,
    JSON_MEDIA_TYPE,
    ApiRequest,
    ApiResponse,
    HttpError,
    build_error_response,
)
from mobility.serving.http.middleware import Activity, AdmissionMiddleware, build_response
from mobility.serving.http.request_queue import RequestQueue
from mobility.serving.http.table_requests import (
    AGGREGATION_PARSER,
    GPS_PARSER,
    POINT_PARSER,
    QUERY_PARSER,
    ROUTE_PARSER,
    STAY_PARSER,
    TableParser,
)
from mobility.serving.settings import ENDPOINT_ROLES, MODEL_KINDS, ServingSettings
from mobility.tables.json_rows import to_json

_PAGE_DIRECTORY = Path(__file__).parents[1] / "page"
_PAGE_FILES = {"/": "index.html", "/docs": "docs.html"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_ERROR_DESCRIPTIONS = {
    400: "The request as a whole is invalid.",
    401: "The token is missing or wrong.",
    403: "The Origin or Host header is not allowed.",
    404: "The path does not exist, or the server has no such model.",
    408: "The body did not arrive in time.",
    413: "The request exceeds a limit that /v1/models lists.",
    429: "The queue is full. See Retry-After.",
    503: "A deployment is starting, or the server is stopping.",
}
# Trying these at /docs changes nothing.
_HARMLESS_EXAMPLES = {"traffic": {"speeds": []}, "traffic_delete": {"closure_id": ["example"]}}
_OSRM_PATH_PATTERN = re.compile(r"/(?:(route|match|table|nearest)(?:/v(\d+))?(?:/.*)?|\w+/v\d+/.+)")


class Backend(Protocol):
    """The replica, as the application uses it. Every coroutine may raise HttpError or InputError."""

    replica_id: str
    activity: Activity

    async def handle_request(self, request: ApiRequest) -> ApiResponse: ...
    async def is_ready(self) -> bool: ...
    async def describe_models(self) -> dict[str, Any]: ...
    async def reload_models(self) -> dict[str, str]: ...
    async def scrape_metrics(self) -> bytes: ...
    def get_examples(self) -> dict[str, Any]: ...
    def record_request(self, endpoint: str, status_code: int, latency_s: float, counts: Mapping[str, int]) -> None: ...


def create_app(backend: Backend, settings: ServingSettings, access: AccessPolicy) -> FastAPI:
    """A route's name is the `endpoint` of its ApiRequest and of its metrics."""
    app = FastAPI(
        title="Mobility",
        version=version("mobility"),
        # FastAPI's own /docs loads scripts from a CDN.
        openapi_url=None,
        redirect_slashes=False,
        # Spans and log records would contain the coordinates in OSRM's URLs.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        responses={
            code: {"model": schemas.ErrorBody, "description": text} for code, text in _ERROR_DESCRIPTIONS.items()
        },
        exception_handlers={HttpError: _handle_error, InputError: _handle_error, HTTPException: _handle_routing_error},
    )
    _add_model_routes(app, backend, settings)
    _add_admin_routes(app, backend, settings)
    _add_page_routes(app, backend)
    app.add_middleware(
        AdmissionMiddleware, access=access, activity=backend.activity, record_request=backend.record_request
    )
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("authorization", "content-type"),
            expose_headers=("retry-after", "x-model-version"),
        )
    return app


def _add_model_routes(app: FastAPI, backend: Backend, settings: ServingSettings) -> None:
    queues = {role: RequestQueue(getattr(settings.scaling, role).max_queue, settings.limits) for role in settings.roles}

    async def handle_model_request(request: Request) -> Response:
        endpoint = request.scope["route"].name
        if (role := ENDPOINT_ROLES[endpoint]) not in queues:
            raise HttpError("NoModel", f"This server was started without a {MODEL_KINDS[role]} model.", 404)
        async with queues[role].admit_request(request) as body:
            result = await backend.handle_request(_build_api_request(endpoint, request, body))
        headers = {"x-model-version": result.model_version, "x-replica": backend.replica_id}
        return build_response(request.scope, result, headers if result.model_version else {})

    def add_table_route(name: str, summary: str, parser: TableParser[Any], body_type: type) -> None:
        app.post(
            f"/v1/{name}",
            name=name,
            summary=summary,
            response_model=body_type,
            responses={200: {"content": {ARROW_MEDIA_TYPE: schemas.BINARY_CONTENT}}},
            openapi_extra=schemas.describe_table_request(parser),
        )(handle_model_request)

    def add_osrm_route(name: str, body_type: type) -> None:
        options: dict[str, Any] = {"name": name, "response_model": body_type}
        path, summary = f"/{name}/v1/{{profile}}", f"OSRM's {name} service"
        app.get(
            f"{path}/{{coordinates:path}}", summary=summary, openapi_extra=schemas.describe_osrm_url(name), **options
        )(handle_model_request)
        app.post(
            path,
            summary=f"{summary}, with a JSON body",
            operation_id=f"{name}_post",
            openapi_extra=schemas.describe_osrm_body(name),
            **options,
        )(handle_model_request)
        app.post(f"{path}/", include_in_schema=False, **options)(handle_model_request)

    add_table_route("routes", "Predict routes", QUERY_PARSER, schemas.TableBody[schemas.PredictedRouteRow])
    add_osrm_route("route", schemas.OsrmRouteBody)
    add_table_route("matrix", "Compute travel times between points", POINT_PARSER, schemas.MatrixBody)
    add_osrm_route("table", schemas.OsrmTableBody)
    add_osrm_route("nearest", schemas.OsrmNearestBody)
    add_table_route("recover", "Recover routes from GPS", GPS_PARSER, schemas.RecoveryBody)
    add_osrm_route("match", schemas.OsrmMatchBody)
    add_table_route("destinations", "Predict destinations", STAY_PARSER, schemas.TableBody[schemas.DestinationRow])
    add_table_route("score", "Score driven routes", ROUTE_PARSER, schemas.TableBody[schemas.ScoredRouteRow])
    add_table_route("aggregate", "Aggregate routes by edge or by flow", AGGREGATION_PARSER, schemas.AggregationBody)
    for method, operation_id, summary, body_type, operation in (
        (
            "POST",
            "traffic",
            "Report recent speeds, or closures",
            schemas.TrafficBody,
            schemas.describe_traffic_request(),
        ),
        (
            "GET",
            "traffic_get",
            "List the speeds and closures",
            schemas.TrafficListBody,
            schemas.describe_options(ListingOptions),
        ),
        (
            "DELETE",
            "traffic_delete",
            "Delete speeds and closures",
            schemas.DeletionBody,
            schemas.describe_options(DeletionOptions),
        ),
    ):
        app.add_api_route(
            "/v1/traffic",
            handle_model_request,
            methods=[method],
            name="traffic",
            operation_id=operation_id,
            summary=summary,
            response_model=body_type,
            openapi_extra=operation,
        )
    app.get(
        "/v1/network",
        name="network",
        summary="Get the road segments that the map page draws",
        response_class=Response,
        responses={200: {"content": {BINARY_MEDIA_TYPE: schemas.BINARY_CONTENT}}},
    )(handle_model_request)


def _add_admin_routes(app: FastAPI, backend: Backend, settings: ServingSettings) -> None:
    @app.get("/v1/models", name="models", summary="Describe the models and limits", response_model=schemas.ModelsBody)
    async def describe_models() -> Response:
        return _build_json_response(await backend.describe_models() | {"limits": settings.limits.model_dump()})

    @app.post(
        "/v1/models/reload",
        name="reload",
        summary="Check for new models now",
        response_model=schemas.ModelsBody,
        responses={409: {"model": schemas.ErrorBody, "description": "The new model is invalid, and was not loaded."}},
    )
    async def reload_models() -> Response:
        if load_errors := await backend.reload_models():
            raise HttpError("ModelRefused", f"{' '.join(load_errors.values())} The old model keeps serving.", 409)
        return await describe_models()

    @app.get(
        "/metrics",
        name="metrics",
        summary="Get this node's Prometheus metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
    )
    async def scrape_metrics() -> Response:
        return Response(await backend.scrape_metrics(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/healthz", name="healthz", summary="Check that every deployment is ready", openapi_extra={"security": []})
    async def check_health() -> Response:
        if not await backend.is_ready():
            raise HttpError("NotReady", "A deployment has no running replica.", 503)
        return _build_json_response({"status": "ok"})


def _add_page_routes(app: FastAPI, backend: Backend) -> None:
    files = StaticFiles(directory=_PAGE_DIRECTORY)

    async def get_file(request: Request) -> Response:
        name = request.path_params["file"] if request.path_params else _PAGE_FILES[request.scope["route"].path]
        response = await files.get_response(name, request.scope)
        response.headers.update(_PAGE_HEADERS)
        return response

    for path in (*_PAGE_FILES, "/page/{file:path}"):
        app.get(path, name="page", include_in_schema=False)(get_file)

    @app.get("/openapi.json", name="openapi", include_in_schema=False)
    async def get_openapi_document() -> Response:
        """Adds the security schemes, which middleware enforces, and examples that are valid for the live models."""
        document = copy.deepcopy(app.openapi())
        examples: dict[str, Any] = backend.get_examples() | _HARMLESS_EXAMPLES
        schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
        document["components"]["securitySchemes"] = schemes
        document["security"] = [{}, *({name: []} for name in schemes)]
        for operation in (operation for methods in document["paths"].values() for operation in methods.values()):
            example = examples.get(operation["operationId"].removesuffix("_post"), {})
            if example and "requestBody" in operation:
                body = example
                if "coordinates" in example:
                    body = {
                        "coordinates": [list(map(float, pair.split(","))) for pair in example["coordinates"].split(";")]
                    }
                operation["requestBody"]["content"][JSON_MEDIA_TYPE]["example"] = body
            for parameter in operation.get("parameters", ()):
                if parameter["name"] in example:
                    parameter["example"] = example[parameter["name"]]
        return _build_json_response(document)


def _build_api_request(endpoint: str, request: Request, body: bytes) -> ApiRequest:
    declared_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    content_type = declared_type if declared_type in (ARROW_MEDIA_TYPE, *FILE_SUFFIXES) else JSON_MEDIA_TYPE
    accept_header = request.headers.get("accept", "")
    default_type = ARROW_MEDIA_TYPE if content_type == ARROW_MEDIA_TYPE else JSON_MEDIA_TYPE
    accept = next((name for name in (ARROW_MEDIA_TYPE, JSON_MEDIA_TYPE) if name in accept_header), default_type)
    query_string = request.scope["query_string"].decode("latin-1")
    return ApiRequest(endpoint, body, query_string, content_type, accept, **request.path_params, method=request.method)


def _build_json_response(document: dict[str, Any]) -> Response:
    return Response(to_json(document), media_type=JSON_MEDIA_TYPE)


async def _handle_error(request: Request, error: HttpError | InputError) -> Response:
    return build_response(request.scope, build_error_response(error))


async def _handle_routing_error(request: Request, exception: HTTPException) -> Response:
    status = HTTPStatus(exception.status_code)
    error = HttpError(status.phrase.replace(" ", ""), f"{status.phrase}. The API is described at /docs.", status.value)
    if match := _OSRM_PATH_PATTERN.fullmatch(request.scope["path"]):
        service, version = match.groups()
        code = "InvalidService" if not service else "InvalidUrl" if version in (None, "1") else "InvalidVersion"
        message = (
            "This server has OSRM's route, match, table and nearest services, but not trip or tile. Send "
            "GET /{service}/v1/{profile}/{coordinates}, or POST /{service}/v1/{profile} with a JSON body."
        )
        return build_response(request.scope, build_error_response(HttpError(code, message)))
    return build_response(request.scope, build_error_response(error), dict(exception.headers or {}))
