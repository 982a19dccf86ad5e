"""Prints a round's clients, ranked by their share of the global step."""

from monitor.cli import export
from monitor.cli.output import print_table, say
from monitor.reports.shares import RoundShares
from monitor.util.text import counted

_RANKS_IN_A_LAYER = ("Largest", "Second", "Third")


def print_ranking(ranking: RoundShares, top: int) -> None:
    say(f"Federation {ranking.federation}, round {ranking.round}: shares of the global step", "bold")
    clients = ranking.clients[: top or None]
    rows = [(row.client, "-" if row.share is None else f"{row.share:.1%}", ", ".join(row.flags)) for row in clients]
    print_table(("Client", ">Share", "Flags"), rows)
    leaders = {
        layer: sorted(((row.layers.get(layer, 0), row.client) for row in ranking.clients), reverse=True)
        for layer in ranking.layer_names
    }
    most_uneven = set(sorted(leaders, key=leaders.__getitem__, reverse=True)[: top or None])
    if leaders:
        say()
        print_table(
            ("Layer", *_RANKS_IN_A_LAYER),
            (
                (layer, *(f"{share:4.0%} {client}" for share, client in ranked[: len(_RANKS_IN_A_LAYER)]))
                for layer, ranked in leaders.items()
                if layer in most_uneven
            ),
        )
    say()
    say("A share is the client's weight times the norm of its update, over the sum of these.", "dim")
    if not ranking.is_weighted:
        say("The weights of this round could not be recovered, so all clients count as equal.", "dim")
    for left_out, noun in ((len(ranking.clients) - len(clients), "client"), (len(leaders) - len(most_uneven), "layer")):
        if left_out:
            say(f"{counted(left_out, noun)} left out (--top 0 shows all)", "dim")


def print_ranking_csv(ranking: RoundShares) -> None:
    """A row for each client and layer, after one with no layer for the whole model."""
    rows = (
        {"round": ranking.round, "client": row.client, "layer": layer, "share": share}
        for row in ranking.clients
        for layer, share in [(None, row.share), *row.layers.items()]
    )
    export.print_csv(("round", "client", "layer", "share"), rows)
