"""`mediator invite`."""

import sys
import time
from typing import Annotated

import typer

from mediator.commands.remote import AsJson, NoNode, Remote, print_json
from mediator.commands.terminal import print_facts
from mediator.config.settings import DAY, load_settings
from mediator.keys.identities import Identities
from mediator.keys.key_file import load_keys
from mediator.operator.invitation import make_invitation
from mediator.operator.shapes import Invitation, NewInvitation
from mediator.operator.token import token_path
from mediator.operator.wording import actions


def invite(
    days: Annotated[float, typer.Option(min=0, max=3650, help="How long it can be used.")] = 7,
    as_json: AsJson = False,
) -> None:
    """Make an invitation that enrols one wallet, for REGISTRATION=invitation."""
    invitation = _from_node(days) or _from_key_file(days)
    if not invitation.needed:
        print(actions.INVITATION_NOT_NEEDED, file=sys.stderr)
    if as_json:
        print_json(invitation)
    else:
        print_facts(
            {
                "Code": invitation.code,
                "DID": invitation.did,
                "Invitation": invitation.invitation_url,
                "V1": invitation.v1_invitation_url,
                "V1-legacy": invitation.v1_legacy_invitation_url,
            }
        )


def _from_node(days: float) -> Invitation | None:
    settings = load_settings()
    if not (settings.operator_token or token_path(settings).exists()):
        return None
    try:
        return Remote().call("POST", "/invitations", Invitation, NewInvitation(days))
    except NoNode:
        if settings.keys_path.exists():
            return None
        raise


def _from_key_file(days: float) -> Invitation:
    settings = load_settings()
    identities = Identities(load_keys(settings.keys_path), settings.public_url or settings.listen.url)
    print("No node could be asked, so this comes from the key file and is not in the log.", file=sys.stderr)
    return make_invitation(settings, identities, time.time() + days * DAY)
