"""What `tally serve` itself does with the usage database, before its services start and after they stop."""

from contextlib import suppress

from triton_tally.server.log import say
from triton_tally.settings import Settings
from triton_tally.usage import journal, ledger
from triton_tally.usage.database import Database, DatabaseAway
from triton_tally.usage.keys import KeyCopy


class ServedLedger:
    def __init__(self, settings: Settings) -> None:
        self._database = database = Database(settings)
        self.name = database.name
        self.url = database.url.render_as_string(hide_password=False)
        database.check()
        copy = KeyCopy(database)
        with suppress(DatabaseAway):  # the services say so themselves
            copy.refresh()
        database.close()

    def close(self) -> None:
        """The disk may go away with the server, as in a container, so no record should be left on it."""
        try:
            if journal.writers(self._database.folder):
                ledger.recover(self._database)
        except (DatabaseAway, OSError) as error:
            say(f"{error}. Records wait in {self._database.folder} for the next start.")
