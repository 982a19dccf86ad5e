"""Which tensors a client may leave out. Under FedBN, or with personal heads, it leaves out the same ones each round."""

from collections.abc import Mapping

from msgspec.structs import replace

from monitor.rules.federation.memory import ClientMemory
from monitor.rules.federation.verdict import STRUCTURE, RoundFinding, RoundInput


def is_new_omission(omitted: str, past: ClientMemory) -> bool:
    """It leaves out other tensors than it is known to. That is reported at once, without its round."""
    return bool(omitted) and past.omitted not in (None, omitted)


def judge_omissions(
    given: RoundInput, memories: Mapping[str, ClientMemory]
) -> tuple[list[RoundFinding], dict[str, ClientMemory]]:
    """Learn what each new client leaves out. If most others leave out nothing, that is a finding for one round."""
    is_custom = 2 * sum(bool(profile.omitted) for profile in given.profiles.values()) >= len(given.profiles)
    findings, learnt = [], dict(memories)
    for name, past in memories.items():
        if past.omitted is None and name in given.profiles:
            omitted = given.profiles[name].omitted
            learnt[name] = replace(past, omitted=omitted)
            if omitted and not is_custom:
                message = f"it left out tensors that most clients send: {omitted.partition(' ')[2]}"
                findings.append(RoundFinding(name, STRUCTURE, message))
    return findings, learnt
