"""Where the calls are in an export or a server's log. What a call looks like is left to `formats`."""
