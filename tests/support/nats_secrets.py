"""Keys, JWTs and certificates, made as the administrator of a NATS system would hand them out."""

import base64
import json
import os
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import nkeys
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


class Nkey:
    def __init__(self, kind=nkeys.PREFIX_BYTE_USER):
        self.seed = nkeys.encode_seed(os.urandom(32), kind).decode()
        self._pair = nkeys.from_seed(self.seed.encode())
        self.public = self._pair.public_key.decode()

    def issue(self, subject, kind, claims=None, **outer):
        body = {"iat": int(time.time()) - 60, "iss": self.public, "sub": subject.public, "name": kind} | outer
        body["nats"] = {"type": kind, "version": 2} | (claims or {})
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
        signed = b".".join(_base64url(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + _base64url(self._pair.sign(signed))).decode()


def _base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class Operator:
    """An operator with one account that may use JetStream. `config` puts a server under it.

    With `scope`, it has a signing key that gives its users those permissions.
    """

    def __init__(self, scope=None, **limits):
        operator = Nkey(nkeys.PREFIX_BYTE_OPERATOR)
        self._account, system = Nkey(nkeys.PREFIX_BYTE_ACCOUNT), Nkey(nkeys.PREFIX_BYTE_ACCOUNT)
        limits = UNLIMITED | {"conn": -1} | (limits or {"disk_storage": -1, "streams": -1, "consumer": -1})
        self._scoped = scope and Nkey(nkeys.PREFIX_BYTE_ACCOUNT)
        claims = {"limits": limits}
        if scope:
            key = {
                "kind": "user_scope",
                "key": self._scoped.public,
                "role": "node",
                "template": UNLIMITED | scope,
            }
            claims["signing_keys"] = [key]
        self.config = {
            "operator": operator.issue(operator, "operator"),
            "system_account": system.public,
            "resolver": "MEMORY",
            "resolver_preload": {
                self._account.public: operator.issue(self._account, "account", claims),
                system.public: operator.issue(system, "account"),
            },
        }

    def creds(self, path, claims=None, scoped=False, **outer):
        user = Nkey()
        if scoped:
            jwt = self._scoped.issue(user, "user", {"issuer_account": self._account.public})
        else:
            jwt = self._account.issue(user, "user", UNLIMITED | (claims or {}), **outer)
        path.write_text(
            "-----BEGIN NATS USER JWT-----\n"
            f"{jwt}\n"
            "------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed}\n------END USER NKEY SEED------\n"
        )
        return path


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.file = self._certify(name, self._key, x509.BasicConstraints(True, None), usage, critical=True)

    def issue(self, name, address="127.0.0.1"):
        """The files of a certificate and of its key."""
        key, key_file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{self._name}-{name}.key"
        key_file.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
        return self._certify(name, key, names, critical=False), str(key_file)

    def _certify(self, name, key, *extensions, critical):
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string(f"CN={self._name}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical)
        path = self._folder / f"{self._name}-{name}.pem"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return str(path)

    def server_tls(self, address="127.0.0.1", **more):
        cert_file, key_file = self.issue("server", address)
        return {"cert_file": cert_file, "key_file": key_file} | more
