"""Named tokens."""

from datetime import UTC, datetime

from starlette.exceptions import HTTPException

from bridge.accounts.operator_tokens import TOKENS_MAX, NamedToken, NameTaken, OperatorTokens, TooManyTokens
from mediator.operator import shapes
from mediator.operator.access import digest_of, new_token
from mediator.operator.operations.call import Call, needs


def _stored(call: Call) -> OperatorTokens:
    return OperatorTokens(call.store.records, call.store.keys)


def _created(token: NamedToken) -> datetime:
    return datetime.fromtimestamp(token.created, UTC)


@needs("administer")
async def tokens(call: Call) -> shapes.Tokens:
    """The named tokens, oldest first, without their secrets."""
    return shapes.Tokens(
        [
            shapes.Token(token.name, token.scopes, _created(token), token.created_by)
            for token in await _stored(call).all()
        ]
    )


@needs("administer")
async def create_token(call: Call, wanted: shapes.NewToken) -> shapes.CreatedToken:
    """Makes a token that holds on every node. Only this answer ever has it."""
    name, token, scopes = wanted.name.lower(), new_token(), sorted(map(str, set(wanted.scopes)))
    if name == shapes.OWNER:
        raise HTTPException(409, f"The name {name} stands for OPERATOR_TOKEN in the log. Choose another.")
    try:
        now = call.store.link.clock.now()
        await _stored(call).add(NamedToken(name, digest_of(token), scopes, now, call.caller.name))
    except NameTaken:
        raise HTTPException(409, f"A token named {name} exists. Revoke it, or choose another name.") from None
    except TooManyTokens:
        raise HTTPException(
            409, f"There are {TOKENS_MAX} tokens, which is the most. Revoke one first."
        ) from None
    await call.record("create_token", target=name)
    return shapes.CreatedToken(name, scopes, token)


@needs("administer")
async def revoke_token(call: Call, question: shapes.TokenQuestion) -> shapes.RevokedToken:
    """Answers once no node takes the token, or a console session that was opened with it."""
    if question.name == shapes.OWNER:
        raise HTTPException(409, "To replace the operator's own token, change OPERATOR_TOKEN and restart.")
    if not await _stored(call).revoke(
        question.name, lambda token: question.created in (None, _created(token))
    ):
        if any(token.name == question.name for token in await _stored(call).all()):
            raise HTTPException(409, "Another token has this name now, so nothing was revoked.")
        raise HTTPException(404, f"No token is named {question.name}.")
    await call.record("revoke_token", target=question.name)
    return shapes.RevokedToken(question.name)
