"""Start-up checks that refuse to expose keys, prompts or KV to other machines.

Each check raises `ConfigError`. With --allow-insecure, a check of exposure only logs a warning.
"""

import logging
import ssl

from kvrelay.common.config.settings import AccessSettings, RouterSettings, WorkerPlan
from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import is_loopback, resolve

logger = logging.getLogger(__name__)

_FIRST_RAY_WITH_TOKENS = 2, 52


def has_api_key(settings: RouterSettings) -> bool:
    """Whether the router's clients need a key. A keys file that is in force always has a key."""
    return bool(settings.api_key) or settings.api_keys_file is not None


def check_router(host: str, settings: RouterSettings, access: AccessSettings) -> None:
    """Check the router's keys and certificate. Beyond loopback, require an API key and TLS."""
    if settings.api_key and settings.api_key == settings.admin_key:
        raise ConfigError("--admin-key must differ from --api-key, or every client is an admin")
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile")
    if settings.ssl_certfile:
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        except OSError as error:
            raise ConfigError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its unencrypted "
                f"key: {error}"
            ) from error
    if is_loopback(resolve(host)):
        return
    if not has_api_key(settings):
        _refuse_or_warn(access, f"anyone who reaches {host} could use the model", "--api-key")
    if not settings.ssl_certfile and not settings.allow_plaintext:
        remedy = "--ssl-certfile, or --allow-plaintext behind a proxy that has TLS"
        _refuse_or_warn(access, f"keys and prompts would reach {host} unencrypted", remedy)


def check_worker(plan: WorkerPlan) -> None:
    """Beyond loopback, require a cluster secret, and consent to unauthenticated KV events.

    The operator consents with `"open": true` in --kv-events-config.
    """
    access, host = plan.access, plan.listen.host
    if not access.secret_is_given and not is_loopback(resolve(host)):
        problem = f"the worker listens on {host}, but other machines lack this machine's secret"
        _refuse_or_warn(access, problem, "every router and worker the same --cluster-secret")
    if not (events := plan.worker.kv_events_config) or events.publisher != "zmq":
        return
    unauthenticated = events.unauthenticated_sockets(secret_is_given=access.secret_is_given)
    endpoints = zip((events.endpoint, events.replay_endpoint), unauthenticated, strict=True)
    for exposed_host in sorted(
        {address[0] if address else host for address, is_exposed in endpoints if is_exposed}
    ):
        risk = f"anyone who reaches {exposed_host} can read prompts from the KV events"
        if events.open or is_loopback(resolve(exposed_host)):
            logger.warning("%s, as --kv-events-config asks", risk)
        else:
            _refuse_or_warn(
                access, risk, '--cluster-secret to close them, or "open": true to confirm'
            )


def check_ray_version(version: str, access: AccessSettings) -> None:
    """Require a Ray that is new enough to authenticate its callers."""
    if tuple(map(int, version.split(".")[:2])) < _FIRST_RAY_WITH_TOKENS:
        risk = f"Ray {version} does not authenticate, so whoever reaches it could read prompts"
        _refuse_or_warn(access, risk, "kvrelay a newer one, with `pip install -U 'ray[default]'`")


def check_ray_token(nodes_without_token: str, access: AccessSettings) -> None:
    """Refuse a Ray in which the listed nodes run without token authentication."""
    if nodes_without_token:
        risk = (
            f"Ray does not authenticate (nodes {nodes_without_token}), so whoever reaches it could "
            "read the cluster secret, the API keys and prompts"
        )
        _refuse_or_warn(
            access, risk, "every Ray node RAY_AUTH_MODE=token, as docs/deploying.md shows"
        )


def _refuse_or_warn(access: AccessSettings, risk: str, remedy: str) -> None:
    if not access.allow_insecure:
        raise ConfigError(f"{risk}. Give {remedy}; or accept that with --allow-insecure.")
    logger.warning("%s (--allow-insecure)", risk)
