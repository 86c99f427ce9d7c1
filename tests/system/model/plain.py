"""Who owns which name and message, as docs/guarantees.md says. Nothing here talks to a mediator.

A *key* is a name that a wallet can sign with. A *mark* is the same for every replay of a request.
"""

from dataclasses import dataclass, field

CAPACITY = 6
# Beyond that, a mailbox has this much room for names that hold no mail.
RESERVE = 2
# Refusals, each as a status and a problem code.
NOT_ENROLLED = 403, "e.p.req.not_enroll"
BLOCKED = 403, "e.p.req.blocked"
FORGEABLE = NO_CONNECTION = 403, "e.p.trust"
REPLAYED = 409, "e.p.crypto.message.dejavu"
NO_ROTATION = 409, "e.p.did"


class Refused(Exception):
    """Its arguments are the status and the code. A refused request changes no name and no mail."""


@dataclass(eq=False)
class Message:
    label: str
    name: str
    id: str | None = None
    # At most so many.
    deliveries: int = 0


@dataclass(eq=False)
class ModelAccount:
    owner: str
    mailbox: str | None = None
    blocked: bool = False
    mail: list[Message] = field(default_factory=list)
    keylist: list[str] = field(default_factory=list)
    # Marks of the requests that work once. They go with the account.
    seen: set = field(default_factory=set)
    # Labels of the forwards that would now count as retries.
    stored: set[str] = field(default_factory=set)
    # Its v1 wallet has answered a ping or acknowledged mail.
    confirms: bool = False
    # It has taken implicit delivery, to which Pickup 2.0 gives way.
    implicit: bool = False

    def first_sight(self, mark):
        new = mark not in self.seen
        self.seen.add(mark)
        return new

    def has_room_for(self, name):
        is_empty = all(message.name != name for message in self.mail)
        return len(self.mail) < CAPACITY + RESERVE * is_empty

    def delete(self, messages):
        """Returns whether any of them was still there."""
        before, self.mail = self.mail, [message for message in self.mail if message not in messages]
        return before != self.mail


@dataclass
class Hold:
    account: ModelAccount
    takes_mail: bool = True
    # The account has rotated away from this key.
    retired: bool = False


class Model:
    def __init__(self):
        self.accounts: list[ModelAccount] = []
        self.holds: dict[str, Hold] = {}
        # Each freed name, and the account that lost it.
        self._barred: dict[str, ModelAccount] = {}

    def owned_by(self, key):
        return next((account for account in self.accounts if account.owner == key), None)

    def sign_in(self, key):
        if not (account := self.owned_by(key)):
            raise Refused(*NOT_ENROLLED)
        if account.blocked:
            raise Refused(*BLOCKED)
        return account

    def recipient(self, name):
        hold = self.holds.get(name)
        return hold.account if hold and hold.takes_mail and not hold.account.blocked else None

    def is_proven(self, name):
        return self.holds[name].retired or self.holds[name].account.owner == name

    def _give(self, name, account):
        if (hold := self.holds.get(name)) and hold.account is not account:
            self._unlist(hold.account, name)
        self.holds[name] = Hold(account)
        self._barred.pop(name, None)

    def _unlist(self, account, name):
        account.keylist = [listed for listed in account.keylist if listed != name]

    def enrol(self, key, *, tagless=False):
        """The account, or None for a denial."""
        if account := self.owned_by(key):
            return None if account.blocked else account
        if hold := self.holds.get(key):
            if hold.retired or hold.account.blocked:
                return None
            if tagless:
                raise Refused(*FORGEABLE)
        self.accounts.append(account := ModelAccount(key))
        self._give(key, account)
        return account

    def update(self, key, name, add, mark, *, tagless=False):
        account, hold = self.sign_in(key), self.holds.get(name)
        if tagless and not add:
            raise Refused(*FORGEABLE)
        if not account.first_sight(mark):
            raise Refused(*REPLAYED)
        listed = name in account.keylist
        if not (hold and hold.account is account):
            if not add:
                return "no_change"
            if hold or self._barred.get(name) is account:
                return "client_error"
            self._give(name, account)
        hold = self.holds[name]
        unchanged, hold.takes_mail = listed == hold.takes_mail == add, add
        if not add:
            self._unlist(account, name)
        elif not listed:
            account.keylist.append(name)
        return "no_change" if unchanged else "success"

    def rotate(self, prior, key, *, tagless=False):
        if not self.owned_by(prior):
            return
        account, hold = self.sign_in(prior), self.holds.get(key)
        if tagless:
            raise Refused(*FORGEABLE)
        if hold and (self.is_proven(key) or hold.account.blocked):
            raise Refused(*NO_ROTATION)
        self._give(key, account)
        self.holds[prior].retired, account.owner = True, key

    def free(self, name, account):
        """The status that the operator gets."""
        if name not in self.holds:
            return 404
        if self.is_proven(name) or self.holds[name].account is not account:
            return 409
        del self.holds[name]
        self._unlist(account, name)
        self._barred[name] = account
        return 200

    def remove(self, account):
        self.accounts.remove(account)
        self.holds = {name: hold for name, hold in self.holds.items() if hold.account is not account}
        account.mail = []
