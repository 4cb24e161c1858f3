"""Counts what a decode node computes for a client that has left."""

from support.cluster import eventually, frozen

UNDER_WAY = 200
"""Allows for the steps between two statuses, and for those of a node that has woken but not yet read its socket."""
_ASKED = 1700


def tokens_after_hanging_up(router, messages, **fields):
    """Decode is frozen until the router has cancelled, so a slow router or test adds nothing to the count."""

    def computed():
        return router.count("decode", "tokens_computed")

    router.settle()
    before = computed()
    with router.abandoned(messages, _ASKED, ignore_eos=True, **fields) as client:
        eventually(lambda: computed() > before)
        with frozen(router.node("decode")):
            client.close()
            eventually(lambda: not router.metric("requests_in_progress"))
            at_cancel = computed()
    assert at_cancel - before < _ASKED - 2 * UNDER_WAY, "too little was left to stop"
    router.settle()
    return computed() - at_cancel
