"""What a program must have before it opens a socket that strangers can reach."""

import logging
import ssl

from kvrelay.common.config.settings import AccessSettings, RouterSettings, WorkerPlan
from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import is_loopback, resolve

logger = logging.getLogger(__name__)

_FIRST_RAY_WITH_TOKENS = 2, 52


def check_router(host: str, settings: RouterSettings, access: AccessSettings) -> None:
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
    if not settings.api_key:
        _refuse(access, f"anyone who reaches {host} could use the model", "--api-key")
    if not settings.ssl_certfile and not settings.allow_plaintext:
        cure = "--ssl-certfile, or --allow-plaintext behind a proxy that has TLS"
        _refuse(access, f"keys and prompts would reach {host} unencrypted", cure)


def check_worker(plan: WorkerPlan) -> None:
    access, host = plan.access, plan.listen.host
    if not access.secret_is_given and not is_loopback(resolve(host)):
        problem = f"the worker listens on {host}, but other machines lack this machine's secret"
        _refuse(access, problem, "every router and worker the same --cluster-secret")
    if not (events := plan.worker.kv_events_config) or events.publisher != "zmq":
        return
    opened = events.open_sockets(secret_is_given=access.secret_is_given)
    endpoints = zip((events.endpoint, events.replay_endpoint), opened, strict=True)
    for open_host in sorted({at[0] if at else host for at, is_open in endpoints if is_open}):
        risk = f"anyone who reaches {open_host} can read prompts from the KV events"
        if events.open or is_loopback(resolve(open_host)):
            logger.warning("%s, as --kv-events-config asks", risk)
        else:
            _refuse(access, risk, '--cluster-secret to close them, or "open": true to confirm')


def check_ray_version(version: str, access: AccessSettings) -> None:
    if tuple(map(int, version.split(".")[:2])) < _FIRST_RAY_WITH_TOKENS:
        risk = f"Ray {version} checks no caller, so whoever reaches it could read prompts"
        _refuse(access, risk, "kvrelay a newer one, with `pip install -U 'ray[default]'`")


def check_ray_token(nodes_without_token: str, access: AccessSettings) -> None:
    if nodes_without_token:
        risk = (
            f"Ray checks no caller (nodes {nodes_without_token}), so whoever reaches it could read "
            "the cluster secret, the API keys and prompts"
        )
        _refuse(access, risk, "every Ray node RAY_AUTH_MODE=token, as docs/deploying.md shows")


def _refuse(access: AccessSettings, risk: str, cure: str) -> None:
    if not access.allow_insecure:
        raise ConfigError(f"{risk}. Give {cure}; or accept that with --allow-insecure.")
    logger.warning("%s (--allow-insecure)", risk)
