"""Make a Flower strategy save its rounds.

Two methods of the strategy object are wrapped where they are, so it keeps its class, its attributes and its own
`start`. Clients are saved before the strategy sees them, as some strategies clip or consume replies in place.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from monitor.integrations.writer import RoundWriter, never_raising

Strategy = TypeVar("Strategy")


def save_flower_rounds(
    strategy: Strategy,
    folder: str | os.PathLike[str],
    *,
    names: Iterable[str] = (),
    keep_rounds: int | None = None,
    client_key: str | None = None,
) -> Strategy:
    """Have a `flwr.serverapp` or `flwr.server` strategy save every round under `folder`, and return it.

    `names` and `keep_rounds` are as for RoundWriter. Clients are named by their node ids, or by what they report
    under `client_key` in their metrics or configuration.
    """
    names = tuple(names)
    recorder = _Recorder(RoundWriter(folder, names=names, keep_rounds=keep_rounds), names, client_key)
    if not isinstance(strategy, type) and hasattr(strategy, "aggregate_train"):
        _wrap_serverapp(strategy, recorder)
    elif not isinstance(strategy, type) and hasattr(strategy, "aggregate_fit"):
        _wrap_server(strategy, recorder)
    else:
        raise TypeError(f"expected a Flower strategy, such as FedAvg(), not {strategy!r}")
    return strategy


class _Recorder:
    def __init__(self, writer: RoundWriter, names: Sequence[str], client_key: str | None) -> None:
        self.writer, self.names, self._client_key = writer, names, client_key
        self._saved_round: int | None = None

    def lacks_global(self, number: int) -> bool:
        """True of the initial model, and after a round that gave no new one."""
        return self._saved_round != number

    def save_global(self, number: int, weights: Any) -> None:
        self._saved_round = number if self.writer.save_global(number, weights) else None

    def client_names(self, reports: Sequence[tuple[object, Mapping[str, Any]]]) -> list[str]:
        """From each client's id and what it reported. Two that claim one name are told apart by their ids."""
        claimed = [str(report.get(self._client_key, id_) if self._client_key else id_) for id_, report in reports]
        counts = Counter(claimed)
        return [name if counts[name] == 1 else f"{name}@{id_}" for name, (id_, _) in zip(claimed, reports, strict=True)]


def _wrap_server(strategy: Any, recorder: _Recorder) -> None:
    from flwr.common import parameters_to_ndarrays

    configure, aggregate = strategy.configure_fit, strategy.aggregate_fit

    def save_global(number: int, parameters: Any) -> None:
        with never_raising(f"read global round {number}"):
            recorder.save_global(number, parameters_to_ndarrays(parameters))

    def configure_fit(server_round: int, parameters: Any, client_manager: Any) -> Any:
        if recorder.lacks_global(server_round - 1):
            save_global(server_round - 1, parameters)
        return configure(server_round, parameters, client_manager)

    def aggregate_fit(server_round: int, results: Any, failures: Any) -> Any:
        with never_raising(f"read the results of round {server_round}"):
            clients = recorder.client_names([(proxy.cid, result.metrics) for proxy, result in results])
            for client, (_, result) in zip(clients, results, strict=True):
                with never_raising(f"read round {server_round} of client {client!r}"):
                    recorder.writer.save_client(server_round, client, parameters_to_ndarrays(result.parameters))
        outcome = aggregate(server_round, results, failures)
        if outcome[0] is not None:
            save_global(server_round, outcome[0])
        return outcome

    strategy.configure_fit, strategy.aggregate_fit = configure_fit, aggregate_fit


def _wrap_serverapp(strategy: Any, recorder: _Recorder) -> None:
    configure, aggregate = strategy.configure_train, strategy.aggregate_train
    held: dict[int, list[Any]] = {}

    def weights(record: Mapping[str, Any]) -> Any:
        """A record made from a list has the keys 0, 1, ...; it borrows the names that the other side uses."""
        if not _is_unnamed(record):
            recorder.names = recorder.names or tuple(record)
            return record
        arrays = [record[str(index)] for index in range(len(record))]
        return dict(zip(recorder.names, arrays, strict=True)) if len(arrays) == len(recorder.names) else arrays

    def configure_train(server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        with never_raising(f"read global round {server_round - 1}"):
            if recorder.lacks_global(server_round - 1):
                if _is_unnamed(arrays) and not recorder.names:
                    held[server_round - 1] = weights(arrays)  # until the replies show whether there are names
                else:
                    recorder.save_global(server_round - 1, weights(arrays))
        return configure(server_round, arrays, config, grid)

    def save_replies(server_round: int, replies: list[Any]) -> None:
        sound = [reply for reply in replies if not reply.has_error() and reply.content.array_records]
        clients = recorder.client_names([(reply.metadata.src_node_id, _reported(reply.content)) for reply in sound])
        key = getattr(strategy, "arrayrecord_key", "arrays")
        records = [reply.content.array_records for reply in sound]
        models = [weights(each[key] if key in each else next(iter(each.values()))) for each in records]
        while held:
            number, arrays = held.popitem()
            recorder.save_global(number, weights({str(index): array for index, array in enumerate(arrays)}))
        for client, model in zip(clients, models, strict=True):
            recorder.writer.save_client(server_round, client, model)

    def aggregate_train(server_round: int, replies: Iterable[Any]) -> Any:
        replies = list(replies)
        with never_raising(f"read the replies of round {server_round}"):
            save_replies(server_round, replies)
        outcome = aggregate(server_round, replies)
        with never_raising(f"read global round {server_round}"):
            if outcome[0] is not None:
                recorder.save_global(server_round, weights(outcome[0]))
        return outcome

    strategy.configure_train, strategy.aggregate_train = configure_train, aggregate_train


def _is_unnamed(record: Mapping[str, Any]) -> bool:
    return set(record) == set(map(str, range(len(record))))


def _reported(content: Any) -> dict[str, Any]:
    records = (*content.metric_records.values(), *content.config_records.values())
    return {key: value for record in records for key, value in record.items()}
