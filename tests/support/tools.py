"""The programs of other projects that deploy/ is tested with."""

import datetime
import ipaddress
import socket
import subprocess

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.needs import need_program
from tests.support.programs import ROOT

CHART = ROOT / "deploy/helm/kvrelay"


def need_tool(name):
    need_program(name, "put it on the PATH; .ci/run shows its conda-forge package")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def helm(*arguments):
    need_tool("helm")
    return subprocess.run(["helm", *map(str, arguments)], capture_output=True, text=True)


def render(*arguments):
    result = helm("template", "kvrelay", CHART, *arguments)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def self_signed(folder):
    """The paths of a certificate for 127.0.0.1, and of its key."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    certificate = builder.add_extension(names, False).sign(key, hashes.SHA256())
    pem, private = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (folder / "tls.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(key.private_bytes(pem, private, serialization.NoEncryption()))
    return folder / "tls.crt", folder / "tls.key"
