"""A slab's side of the roll call, as `DiskKeeper` and `Volume` play it, without files."""

import os

from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.disk.roll_call import Roll, SlabReport


class ModelSlab:
    def __init__(self):
        self.id = os.urandom(8)
        self.durable_roll, self.durable_ledger = Roll(), Ledger()
        self.journal = []
        """Each record's origin and position."""
        self.open()

    def open(self):
        """Begins a life, without what the last one had not saved."""
        self.opening, self.is_admitted = os.urandom(8), False
        self.roll, self.ledger = self.durable_roll, self.durable_ledger.copy()

    def save(self):
        self.durable_roll, self.durable_ledger = self.roll, self.ledger.copy()

    def answer(self, notice):
        if notice and notice.opening != self.opening:
            notice = None
        if notice and notice.ledger:
            self.ledger.merge(notice.ledger)
        if notice and notice.roll:
            self.roll, self.is_admitted = notice.roll, True
        return SlabReport(
            slab=self.id,
            opening=self.opening,
            roll=self.roll,
            is_admitted=self.is_admitted,
            counts=self.ledger.counts(),
            ledger=None if notice else self.ledger.copy(),
        )

    def write(self, origin):
        if self.is_admitted and self.durable_roll.history:
            self.journal.append((origin, self.durable_ledger.position))

    def served(self):
        """Returns the numbers of the journal's entries that it serves."""
        is_void = self.ledger.voider()
        entries = enumerate(self.journal) if self.is_admitted else ()
        return {number for number, entry in entries if not is_void(*entry)}


def call_the_roll(roll_call, slabs, rounds=3):
    """`slabs` are by name. All notices arrive, and all headers are saved."""
    for _ in range(rounds):
        notices = roll_call.notices(slabs, admits=True)
        for name, slab in slabs.items():
            roll_call.hear(name, slab.answer(notices.get(name)))
            slab.save()
