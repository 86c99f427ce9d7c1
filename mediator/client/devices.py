"""The Aries push protocols, by which a wallet tells the mediator which phone to wake."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from msgspec import Struct

from mediator.client.account import RemoteAccount
from mediator.client.link import read_body

Service = Literal["fcm", "apns"]


@dataclass(frozen=True)
class Device:
    token: str = field(repr=False)
    service: Service
    # Only FCM has one.
    platform: str | None


class _DeviceInfo(Struct):
    device_token: str | None = None
    device_platform: str | None = None


def _protocol(service: str) -> str:
    return f"push-notifications-{service}/1.0/"


async def set_device(
    account: RemoteAccount, service: Service, token: str | None, platform: str | None
) -> None:
    """No token unregisters the device."""
    if service not in get_args(Service):
        raise ValueError(f"The service is 'fcm' or 'apns', not {service!r}.")
    body = {"device_token": token} | ({"device_platform": platform} if service == "fcm" else {})
    await account.ask(_protocol(service) + "set-device-info", body)


async def get_device(account: RemoteAccount) -> Device | None:
    for service in get_args(Service):
        info = read_body(await account.ask(_protocol(service) + "get-device-info", {}), _DeviceInfo)
        if info.device_token:
            return Device(info.device_token, service, info.device_platform)
    return None
