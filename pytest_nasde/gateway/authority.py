"""The certificates under which the gateway answers for a model's hosts."""

import ipaddress
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from pytest_nasde.host.cache import digest, write_atomically
from pytest_nasde.host.run_state import Key, RunState

_AUTHORITY = Key[str]("gateway authority")


def certified(run: RunState, hosts: Sequence[str]) -> tuple[str, ssl.SSLContext]:
    """The certificate that a sandbox has to trust, and the context to serve it with. Both last for this run."""
    hosts = sorted(set(hosts))
    own = run.folder / f"gateway-{digest(hosts)}.pem"

    def issue() -> str:
        authority, served = _issue(hosts)
        write_atomically(own, served)
        return authority

    authority = run.once(_AUTHORITY.of(*hosts), issue)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own)
    context.set_alpn_protocols(["http/1.1"])
    return authority, context


def _issue(hosts: Sequence[str]) -> tuple[str, bytes]:
    """The authority's key signs this one certificate and is never stored, so it can vouch for no other host."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def subject(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host.encode("idna").decode())

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    signer, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    issuer, now = name("pytest-nasde authority for one run"), datetime.now(UTC)

    def signed(holder: x509.Name, its_key: ec.EllipticCurvePrivateKey, *uses: x509.ExtensionType) -> bytes:
        # A remote sandbox's clock may be off.
        lasts = (now - timedelta(days=2), now + timedelta(days=30))
        draft = x509.CertificateBuilder(issuer, holder, its_key.public_key(), x509.random_serial_number(), *lasts)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(its_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        )
        for extension in (*uses, *identifiers):
            draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return draft.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    only_signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = signed(issuer, signer, x509.BasicConstraints(True, 0), only_signs)
    served = signed(
        name("pytest-nasde gateway"),
        key,
        x509.BasicConstraints(False, None),
        x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.SubjectAlternativeName(map(subject, hosts)),
    )
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return authority.decode(), secret + served
