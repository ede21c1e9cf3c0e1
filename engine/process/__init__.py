"""The engine as a child process, and the sockets it speaks on."""
