"""The history in SQL: schema, migrations and queries."""
