"""Names that two wallets want. Registering one needs no proof, so only the operator can settle who has it."""

from collections import defaultdict

from starlette.exceptions import HTTPException

from bridge.accounts.contests import Contest
from bridge.accounts.records import Holding
from bridge.books.questions import moment
from bridge.concurrency import each
from mediator.operator import shapes
from mediator.operator.operations.call import Call, needs


def _described(held: Holding, contests: list[Contest]) -> shapes.Name:
    asked = [
        shapes.Asked(one.asker, moment(one.first), moment(one.last))
        for one in contests
        if (one.name_hash, one.holder) == (held.name_hash, held.route.mailbox)
    ]
    return shapes.Name(held.name_hash, held.route.mailbox, held.account.blocked, held.is_proven, asked)


async def _held(call: Call, name_hash: str) -> Holding:
    if not (held := await call.store.registry.holder(name_hash)):
        raise HTTPException(404, "No account holds this name.")
    return held


async def count_contested(call: Call) -> int:
    """The contested names that could be freed."""
    registry = call.store.registry
    claims = {(contest.holder, contest.name_hash) for contest in await registry.contests.recent()}
    return sum(await each(lambda claim: registry.holds_without_proof(*claim), list(claims)))


@needs("read")
async def names(call: Call) -> shapes.Names:
    """The names that a wallet was refused because their present holder has them, the latest first."""
    registry, by_name = call.store.registry, defaultdict(list)
    for contest in await registry.contests.recent():
        by_name[contest.name_hash].append(contest)
    found = dict(zip(by_name, await each(registry.holder, list(by_name)), strict=True))
    described = [_described(held, by_name[name_hash]) for name_hash, held in found.items() if held]
    return shapes.Names([one for one in described if one.asked])


@needs("read")
async def name(call: Call, question: shapes.NameQuestion) -> shapes.Name:
    """Who holds one name, contested or not, and who has asked for it."""
    return _described(await _held(call, question.name), await call.store.registry.contests.recent())


@needs("administer")
async def free_name(call: Call, question: shapes.FreeingQuestion) -> shapes.Freed:
    """Takes one name from `holder`, which cannot register it again. Its other names and its mail stay."""
    held = await _held(call, question.name)
    if held.is_proven:
        raise HTTPException(409, "Its holder has proven this name's keys, so nothing was freed.")
    if not await call.store.keylists.free(question.holder, held.name_hash):
        raise HTTPException(409, f"Mailbox {question.holder} does not hold this name, so nothing was freed.")
    await call.record("free_name", question.holder)
    await call.catch_up()
    return shapes.Freed(held.name_hash, question.holder)
