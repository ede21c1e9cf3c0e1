"""Causes where the prompt is fine, and the cache's size, router, partitions or block size is at fault."""

from inspector.diagnosis.cause import Cause

EVICTION = Cause("eviction", "--num-blocks", "Its prefix was evicted", "Give the cache more blocks.")
CLEARED = Cause("cleared", "the cache", "The cache was cleared", "Its prompt is not at fault.")
ROUTING = Cause("routing", "--router", "The prefix was on another replica", "Send it to where its prefix is.")
ISOLATION = Cause(
    "isolation",
    "cache_salt",
    "Each tenant computes the same prefix",
    "This is the price of isolation. Keep the salts unless everything these tenants send is public: in a shared "
    "cache, first-token time tells one tenant what another sent.",
)
SHORT_PREFIX = Cause(
    "short_prefix",
    "--block-size",
    "The shared prefix is shorter than one block",
    "Use a smaller block size if the model allows it, or lengthen the shared prefix past one block.",
)
ABSENT = Cause(
    "absent",
    "the cache",
    "Its prefix was sent before, but was not cached",
    "That request may have been refused, cancelled or still running, or had a salt that the events do not show. "
    "Or its eviction is no longer on record.",
)
