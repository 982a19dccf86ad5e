"""Counts of hits among cases, by table and row."""

from collections import Counter, defaultdict


class Tally:
    def __init__(self) -> None:
        self.rows: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)

    def add(self, table: str, row: str, hits: int, cases: int = 1) -> None:
        self.rows[table, row].update(hits=int(hits), cases=cases)

    def tables(self) -> dict[str, dict[str, dict[str, int]]]:
        tables: defaultdict[str, dict[str, dict[str, int]]] = defaultdict(dict)
        for (table, row), counts in sorted(self.rows.items()):
            tables[table][row] = dict(counts)
        return tables

    def rate(self, table: str, row: str = "all") -> float:
        return self.rows[table, row]["hits"] / self.rows[table, row]["cases"]

    def show(self) -> None:
        for table, rows in self.tables().items():
            print(f"\n{table}")
            for row, counts in rows.items():
                print(f"  {row:48}{counts['hits']:>7,} of {counts['cases']:<9,}{self.rate(table, row):8.2%}")
