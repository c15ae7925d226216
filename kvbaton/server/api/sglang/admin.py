"""Has the admin routes. They need their own key, since they can stop a deployment or change its answers."""

from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Request
from fastapi.routing import APIRoute
from starlette.responses import JSONResponse, Response

from kvbaton.server.api.generation.endpoints import openapi_body
from kvbaton.server.api.http.body import Body
from kvbaton.server.api.http.dependencies import RouterDependency
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.intake import Intake
from kvbaton.server.api.http.middleware import has_key
from kvbaton.server.api.sglang.admin_schema import AbortRequest, PauseRequest, RoleRequest, UpdateRequest
from kvbaton.server.router.admin import Admin
from kvbaton.server.router.update import Refusal, changed_weights

B = TypeVar("B", bound=Body)


async def _authorized(request: Request, router: RouterDependency) -> Admin:
    options = router.options
    if options.admin_api_key:
        if not has_key(request.headers, options.admin_api_key):
            raise ApiError(401, "the admin key is missing or wrong", code="invalid_api_key")
    elif not options.open_admin_routes:
        message = "the admin routes are closed; start with --admin-api-key or --open-admin-routes"
        raise ApiError(403, message)
    admin: Admin = request.app.state.admin
    return admin


AdminDependency = Annotated[Admin, Depends(_authorized)]

BODIES = (UpdateRequest, PauseRequest, AbortRequest, RoleRequest)
routes = APIRouter()


def _raise_if_refused(refusal: Refusal | None) -> None:
    if refusal:
        raise ApiError(refusal.status, refusal.reason)


async def _body(request: Request, kind: type[B]) -> B:
    """Parses a body that may be empty. Unlike `parsed`, this works while no worker is ready."""
    intake: Intake = request.app.state.intake
    async with intake.body_of(request) as content:
        return await intake.parse(content or bytearray(b"{}"), kind, lambda body: body)


@routes.post("/update_weights_from_disk", openapi_extra=openapi_body(UpdateRequest))
async def update_weights_from_disk(
    request: Request,
    router: RouterDependency,
    admin: AdminDependency,
) -> Response:
    body = await _body(request, UpdateRequest)
    version = str(body.weight_version)
    outcome = await admin.update_weights(body.model_path, version, body.abort_all_requests)
    if isinstance(outcome, Refusal):
        # SGLang's clients read `success` and `message`, so those stand beside the usual error.
        field = "model_path" if outcome.status == 400 else None
        error = ApiError(outcome.status, outcome.reason, field)
        failure = {"success": False, "message": outcome.reason, **error.openai_body()}
        return JSONResponse(failure, outcome.status)
    has_changed = changed_weights(router.dispatcher.ledger)
    if has_changed:
        message = "new requests get these weights"
    else:
        message = "nothing changed: these weights were being served already"
    success = {
        "success": True,
        "weights_changed": has_changed,
        "message": message,
        "weight_version": outcome.name,
        "system_fingerprint": outcome.system_fingerprint,
    }
    return JSONResponse(success)


@routes.post("/pause_generation", openapi_extra=openapi_body(PauseRequest))
async def pause_generation(request: Request, admin: AdminDependency) -> Response:
    mode = (await _body(request, PauseRequest)).mode
    if mode == "in_place":
        message = "in_place would mix old pages with new weights; use retract or abort"
        raise ApiError(400, message, "mode")
    _raise_if_refused(await admin.set_paused(True, abort_running=mode == "abort"))
    return JSONResponse({"status": "ok"})


@routes.post("/continue_generation")
async def continue_generation(admin: AdminDependency) -> Response:
    _raise_if_refused(await admin.set_paused(False))
    return JSONResponse({"status": "ok"})


@routes.post("/flush_cache")
@routes.get("/flush_cache")
async def flush_cache(admin: AdminDependency) -> Response:
    await admin.flush_cache()
    return JSONResponse({"status": "ok"})


@routes.post("/abort_request", openapi_extra=openapi_body(AbortRequest))
async def abort_request(request: Request, admin: AdminDependency) -> Response:
    body = await _body(request, AbortRequest)
    if not body.rid and not body.abort_all:
        raise ApiError(400, "or abort_all is required", "rid")
    rid = "" if body.abort_all else body.rid  # an empty id matches every request
    outcome = await admin.abort(rid, "an administrator aborted it")
    if isinstance(outcome, Refusal):
        raise ApiError(outcome.status, outcome.reason)
    return JSONResponse({"status": "ok", "num_aborted": outcome})


@routes.post("/workers/{id}/role", openapi_extra=openapi_body(RoleRequest))
async def switch_role(id: str, request: Request, admin: AdminDependency) -> Response:
    role = (await _body(request, RoleRequest)).role
    _raise_if_refused(await admin.switch_role(id, role))
    return JSONResponse({"id": id, "role": role})


PATHS = tuple(route.path_regex for route in routes.routes if isinstance(route, APIRoute))
