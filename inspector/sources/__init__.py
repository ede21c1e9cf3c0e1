"""Where events come from: the embedded engine, a simulated cache, a server, the proxy, or a recording."""
