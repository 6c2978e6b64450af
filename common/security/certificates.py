"""Derives the certificates for mutual TLS from the cluster secret.

Every program that has the secret derives the same certificate authority, so no files need to be
distributed.
"""

import datetime
import functools

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvrelay.common.security.secret import derive_key

TLS_SERVER_NAME = "kvrelay"


@functools.cache
def certificates(secret: str) -> tuple[bytes, bytes, bytes]:
    """Return the authority's certificate, a private key and that key's certificate, as PEM."""
    authority, member = (
        ec.derive_private_key(int.from_bytes(derive_key(secret, purpose)[:31]) + 1, ec.SECP256R1())
        for purpose in ("tls authority", "tls member")
    )

    def certify(key: ec.EllipticCurvePrivateKey, name: str) -> bytes:
        return (
            x509.CertificateBuilder(
                issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
                subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
                public_key=key.public_key(),
                serial_number=x509.random_serial_number(),
                not_valid_before=datetime.datetime(2000, 1, 1),
                not_valid_after=datetime.datetime(2999, 1, 1),  # Only a new secret revokes it.
            )
            .add_extension(x509.BasicConstraints(key is authority, None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .sign(authority, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )

    private_key_pem = member.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certify(authority, "authority"), private_key_pem, certify(member, TLS_SERVER_NAME)
