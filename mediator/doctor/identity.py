"""Checks of the key file, and of the address that wallets are given."""

import os
import stat
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from yarl import URL

from bridge.errors import SetupError
from bridge.setup.manifest import Manifest, match_keys
from mediator.config.settings import Settings
from mediator.doctor.documents import get_json
from mediator.doctor.findings import Finding, Status, refusal
from mediator.keys.identities import Identities
from mediator.keys.key_file import Keys, load_keys
from mediator.net.http import Cause, NoAnswer


def key_file(settings: Settings, manifest: Manifest | None) -> tuple[list[Finding], Keys | None]:
    """`manifest` is None when there is no store yet, or it could not be read."""
    path = settings.keys_path
    if not path.exists():
        if manifest:
            detail = f"There is no {path}, and the store opens with no other key file."
            return [Finding("keys", "failure", detail, "Copy it from another node or a backup.")], None
        fix = "Run `mediator keys`, and give every node the same file."
        return [Finding("keys", "warning", f"There is no {path} yet.", fix)], None
    try:
        keys = load_keys(path)
    except SetupError as error:
        return [refusal("keys", error, "Make it readable for the user that runs the mediator.")], None
    in_file = set(keys.generations)
    if not manifest:
        return [_privacy(path, "")], keys
    try:
        match_keys(manifest, keys.store)
    except SetupError as error:
        return [refusal("keys", error, "Correct KEYS_FILE.")], keys
    return [_privacy(path, " and matches the store"), *_generations(in_file, manifest)], keys


def _generations(in_file: set[int], manifest: Manifest) -> list[Finding]:
    findings = []
    if (newest := max(in_file)) > manifest.current:
        detail = f"Generation {newest} is not in use yet, since a node lacks it or none is running."
        findings.append(Finding("keys", "warning", detail, "Give every node this file."))
    if retired := [n for n in in_file if n < manifest.current and n not in manifest.fingerprints]:
        detail = f"The file still holds generation {min(retired)}, which is retired."
        findings.append(Finding("keys", "warning", detail, "Use the file that `mediator keys retire` wrote."))
    return findings


def _privacy(path: Path, and_matches: str) -> Finding:
    if not (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
        return Finding("keys", "ok", f"{path} is private{and_matches}.")
    # Kubernetes and Docker mount a secret so, owned by root, in a container that has no other user.
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return Finding("keys", "ok", f"{path} is mounted read-only (mode {mode:o}){and_matches}.")
    status: Status = "failure" if mode & 0o007 else "warning"
    return Finding("keys", status, f"{path} is open to other users (mode {mode:o}).", f"chmod 600 {path}")


async def public_url(settings: Settings, keys: Keys | None) -> list[Finding]:
    url = settings.public_url or settings.listen.url
    return [await _answers(url, keys), *form_of(url)]


def form_of(url: str) -> list[Finding]:
    if _is_loopback(URL(url).host or ""):
        fix = "Set PUBLIC_URL to the https:// address that wallets will use."
        return [Finding("public_url", "warning", "A loopback address, which only this machine reaches.", fix)]
    if URL(url).scheme == "http":
        fix = "Put TLS in front, and set PUBLIC_URL to its https:// address."
        return [
            Finding("public_url", "warning", "Plain HTTP, which phones and https:// pages may refuse.", fix)
        ]
    return []


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


async def _answers(url: str, keys: Keys | None) -> Finding:
    route = "Make PUBLIC_URL lead to this mediator's LISTEN address."
    foreign = Finding("public_url", "failure", f"{url} answers, but not as a mediator.", route)
    try:
        did = str((await get_json(f"{url}/"))["did"])
    except NoAnswer as error:
        if error.cause is Cause.TLS:
            fix = "Give it a certificate for this name from a public authority."
            return Finding("public_url", "failure", f"{url} has no TLS that this machine trusts.", fix)
        if error.cause in (Cause.NOT_HTTP, Cause.TOO_LARGE):
            return foreign
        fix = f"Start `mediator serve` if it is not running. {route}"
        return Finding("public_url", "warning", f"{url} does not answer.", fix)
    except (ValueError, KeyError, TypeError):
        return foreign
    if keys is None or not (identities := Identities(keys, url)).is_peer_did(did):
        fix = f"{route} All of its nodes need the same KEYS_FILE."
        return Finding("public_url", "failure", f"{url} answers as a mediator with other keys.", fix)
    if did != identities.main.did:
        fix = "Give every node the same PUBLIC_URL, and restart those that had another."
        return Finding("public_url", "warning", f"{url} answers with these keys, but another address.", fix)
    return Finding("public_url", "ok", f"{url} answers with this mediator's keys.")
