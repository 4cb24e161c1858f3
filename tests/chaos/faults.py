"""Each fault leaves every role a live node, and returns when it has been undone."""

import asyncio
import signal

_DURATIONS_S = [0.5, 2, 6]  # below and above what it takes to be given up


async def kill(fleet, rng):
    await _restart(fleet, signal.SIGKILL, rng.choice(fleet.shaky))


async def kill_host(fleet, _):
    await _restart(fleet, signal.SIGKILL, *fleet.shaky)


async def kill_router(fleet, _):
    await _restart(fleet, signal.SIGKILL, fleet.routers[1])


async def drain(fleet, rng):
    await _restart(fleet, signal.SIGTERM, rng.choice([*fleet.shaky, fleet.routers[1]]))


async def freeze(fleet, rng):
    node = rng.choice(fleet.nodes)
    node.signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(rng.choice(_DURATIONS_S))
    finally:
        node.signal(signal.SIGCONT)


async def isolate_host(fleet, rng):
    name, switch = rng.choice(["steady", "shaky"]), fleet.hosts["front"].switch
    switch.ip(f"link set {name} nomaster")
    await asyncio.sleep(rng.choice(_DURATIONS_S))
    switch.ip(f"link set {name} master hub")


async def part_hosts(fleet, rng):
    """The first router still reaches both, so only the transfers fail."""
    for state, duration_s in (("on", rng.choice(_DURATIONS_S)), ("off", 0)):
        commands = (f"link set {name} type bridge_slave isolated {state}" for name in ("steady", "shaky"))
        fleet.hosts["front"].switch.ip(*commands)
        await asyncio.sleep(duration_s)


async def renew_host(fleet):
    """Its new nodes have met nobody, so all that others still hold for that host has leaked."""
    await _restart(fleet, signal.SIGTERM, *fleet.shaky)


async def restart_all(fleet):
    for member in (*fleet.nodes, *fleet.routers):
        await _restart(fleet, signal.SIGTERM, member)


async def _restart(fleet, number, *members):
    await fleet.stop(number, *members)
    await fleet.start(*members)


DECK = [kill, freeze, drain, isolate_host, kill, part_hosts, freeze, kill_router, kill, kill_host]
