"""`tally verify`: the accounting contract, checked on a live server against an independent reference."""
