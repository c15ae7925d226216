"""The admin routes. They have a key of their own, since they can stop a deployment or change its answers."""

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
        raise ApiError(403, "the admin routes are closed; start with --admin-api-key or --open-admin-routes")
    admin: Admin = request.app.state.admin
    return admin


AdminDependency = Annotated[Admin, Depends(_authorized)]

BODIES = (UpdateRequest, PauseRequest, AbortRequest, RoleRequest)
routes = APIRouter()


async def _body(request: Request, kind: type[B]) -> B:
    intake: Intake = request.app.state.intake
    async with intake.body_of(request) as content:
        return await intake.parse(content or bytearray(b"{}"), kind, lambda body: body)


@routes.post("/update_weights_from_disk", openapi_extra=openapi_body(UpdateRequest))
async def update_weights_from_disk(request: Request, router: RouterDependency, admin: AdminDependency) -> Response:
    body = await _body(request, UpdateRequest)
    outcome = await admin.update_weights(body.model_path, str(body.weight_version), body.abort_all_requests)
    if isinstance(outcome, Refusal):
        error = ApiError(outcome.status, outcome.reason, "model_path" if outcome.status == 400 else None)
        return JSONResponse({"success": False, "message": outcome.reason} | error.openai_body(), outcome.status)
    names = {"weight_version": outcome.name, "system_fingerprint": outcome.system_fingerprint}
    changed = changed_weights(router.dispatcher.ledger)
    message = (
        "new requests get these weights" if changed else "nothing changed: these weights were being served already"
    )
    return JSONResponse({"success": True, "weights_changed": changed, "message": message, **names})


@routes.post("/pause_generation", openapi_extra=openapi_body(PauseRequest))
async def pause_generation(request: Request, admin: AdminDependency) -> Response:
    mode = (await _body(request, PauseRequest)).mode
    if mode == "in_place":
        raise ApiError(400, "in_place would mix old pages with new weights; use retract or abort", "mode")
    if refusal := await admin.set_paused(True, abort_running=mode == "abort"):
        raise ApiError(refusal.status, refusal.reason)
    return JSONResponse({"status": "ok"})


@routes.post("/continue_generation")
async def continue_generation(admin: AdminDependency) -> Response:
    if refusal := await admin.set_paused(False):
        raise ApiError(refusal.status, refusal.reason)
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
    outcome = await admin.abort("" if body.abort_all else body.rid, "an administrator aborted it")
    if isinstance(outcome, Refusal):
        raise ApiError(outcome.status, outcome.reason)
    return JSONResponse({"status": "ok", "num_aborted": outcome})


@routes.post("/workers/{id}/role", openapi_extra=openapi_body(RoleRequest))
async def switch_role(id: str, request: Request, admin: AdminDependency) -> Response:
    role = (await _body(request, RoleRequest)).role
    if refusal := await admin.switch_role(id, role):
        raise ApiError(refusal.status, refusal.reason)
    return JSONResponse({"id": id, "role": role})


PATHS = tuple(route.path_regex for route in routes.routes if isinstance(route, APIRoute))
