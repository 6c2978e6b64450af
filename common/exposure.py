"""What a program must have before it listens beyond loopback."""

import logging
import ssl

from kvrelay.common.errors import ConfigError
from kvrelay.common.network import is_loopback, resolve
from kvrelay.common.settings import AccessSettings, RouterSettings, WorkerPlan

logger = logging.getLogger(__name__)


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
    hosts = [plan.listen.host]
    if events := plan.worker.kv_events_config:
        hosts += [at[0] for at in (events.endpoint, events.replay_endpoint) if at]
    exposed = [host for host in hosts if not is_loopback(resolve(host))]
    if exposed and not plan.access.cluster_secret:
        risk = f"anyone who reaches {exposed[0]} could read prompts and command the worker"
        _refuse(plan.access, risk, "--cluster-secret")


def _refuse(access: AccessSettings, risk: str, cure: str) -> None:
    if not access.allow_insecure:
        raise ConfigError(f"{risk}. Give {cure}; or accept that with --allow-insecure.")
    logger.warning("%s (--allow-insecure)", risk)
