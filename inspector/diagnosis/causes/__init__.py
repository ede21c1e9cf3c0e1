"""One cause a file: how to see it in a pair of requests, what to advise, and how to fix it."""
