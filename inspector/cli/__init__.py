"""One module a command. Heavy imports happen inside the commands."""
