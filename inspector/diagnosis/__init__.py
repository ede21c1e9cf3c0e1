"""Why a prompt missed text that a related one had already sent. One request at a time, so it can run live."""
